"""What a checkpoint stores beside its tensors. docs/formats/checkpoint.md specifies it.

Users keep these bytes for years, so nothing here is shared with the classes that a running job uses:
convert.py maps between the two. A struct that is stored by position never changes. One that is stored by
name may gain a field with a default. Anything else is a new version.
"""

import hashlib
from typing import Any

import msgspec

FORMAT = "closeranks-checkpoint"
VERSION = 2
MANIFEST = "checkpoint.json"
CATALOG = "catalog.msgpack"
DCP_METADATA = ".metadata"
DCP_VALUES = "values_0.distcp"

Key = tuple[str | int, ...]
"""A value's way down the nested state."""
Place = tuple[str, int, int]
"""A file's name, an offset and a length. What lies there is in the format of `torch.save`."""


class Layout(msgspec.Struct, array_like=True, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool


class Outline(msgspec.Struct, array_like=True):
    """`tree` is plain values, and lists that begin with a tag. A tensor is an index into `layouts`."""

    tree: Any
    layouts: list[Layout]


class Rng(msgspec.Struct, array_like=True, frozen=True):
    python: bytes
    python_gauss: float | None
    numpy: tuple[bytes, int, int, float]
    cpu: bytes
    device: bytes
    is_synchronised: bool = False


class PassStart(msgspec.Struct, array_like=True):
    epoch: int
    rng: Rng
    loader_rngs: list[bytes]


class LoaderState(msgspec.Struct, array_like=True):
    state_dict: bytes | None
    rng: Rng


class DataPosition(msgspec.Struct, array_like=True):
    """One rank's place in its data."""

    start: PassStart
    drawn: int
    fingerprint: int
    before: LoaderState | None
    after: LoaderState | None


class LoopEnd(msgspec.Struct, array_like=True):
    """How a loop that is over left the script's variables."""

    steps: int
    rng: Rng
    changes: bytes
    reads: bytes = b""


class State(msgspec.Struct, kw_only=True):
    """All that a rank holds, other than large tensors."""

    entries: dict[str, bytes]
    replicated_entries: dict[str, bytes]
    rng: Rng
    loader_rngs: list[bytes] = []
    position: DataPosition | None = None
    """Only in format 1."""
    data: bytes | None = None
    """The place in the data, which has a format of its own: docs/formats/data-position.md."""
    modes: bytes
    gradients: bytes = b""
    frozen: dict[int, bool] = {}
    found: dict[str, bytes] = {}
    """What the loop has changed outside `state=`, as `changes`. `unrestorable` says what is lacking."""
    earlier_loops: list[LoopEnd] = []


class Header(msgspec.Struct):
    format: str
    version: int


class Manifest(Header):
    step: int
    """How many steps the job has finished, in all its loops."""
    world_size: int
    ranks: list[int]
    """Those that have a part."""
    sizes: dict[str, int]
    """Of the parts, the indexes and the files of tensors."""
    checksums: dict[str, str]
    """Of the files that hold no tensors. A tensor is checked against its digest."""
    earlier_loops: list[int] = []
    """How many of those steps each loop before this one ran."""


class Chunk(msgspec.Struct, frozen=True):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    digest: str


class Item(msgspec.Struct):
    """A named tensor, or as much of it as one rank holds."""

    key: Key
    dtype: str
    shape: tuple[int, ...]
    on_cpu: bool
    is_buffer: bool
    chunks: list[Chunk]


class _PartContents(msgspec.Struct):
    signature: str
    """Equal where weights are laid out alike."""
    outline: Outline
    digests: list[str]
    """Of the outline's tensors."""
    items: list[Item]
    values: list[tuple[Key, bytes]]
    """What is named and is no tensor."""
    written: dict[str, Place]
    """The tensors that this rank wrote, by digest."""


class FileCopy(msgspec.Struct):
    """Of one of the script's files."""

    path: bytes
    size: int
    digest: str = ""
    """It is empty if no copy could be made."""

    @property
    def name(self) -> str:
        return f"{self.digest}.file"


class Files(msgspec.Struct):
    """What a resumed job's set-up may overwrite; see `files.outputs`."""

    copies: list[FileCopy] = []
    written: list[bytes] = []
    temporary: list[list[bytes]] = []
    since: int = 0
    folders: list[bytes] = []
    saved: list[bytes] = []


class Part(_PartContents):
    """All that one rank holds."""

    state: State
    settings: dict[str, bytes] = {}
    """What the script's set-up gave each optimizer and scheduler."""
    files: Files = msgspec.field(default_factory=Files)
    fixed: dict[str, int] = {}
    """See `ProtectedState.fixed`."""


class Catalog(msgspec.Struct):
    """The state of the whole job, by name."""

    items: list[Item]
    values: list[tuple[Key, bytes]]
    ambiguous: list[Key]
    """Names under which ranks hold different tensors."""
    places: dict[str, Place]


class _OwnV1(msgspec.Struct, array_like=True):
    entries: dict[str, bytes]
    rng: Rng
    position: DataPosition | None
    loader_rngs: list[bytes] = []


class _SharedV1(msgspec.Struct, array_like=True):
    entries: dict[str, bytes]
    modes: bytes
    gradients: bytes = b""
    frozen: dict[int, bool] = {}


class _PartV1(_PartContents):
    small: tuple[_OwnV1, _SharedV1]


def decode_part(data: bytes, version: int) -> Part:
    if version > 1:
        return msgspec.msgpack.decode(data, type=Part)
    old = msgspec.msgpack.decode(data, type=_PartV1)
    own, shared = old.small
    state = State(
        entries=own.entries,
        replicated_entries=shared.entries,
        rng=own.rng,
        loader_rngs=own.loader_rngs,
        position=own.position,
        modes=shared.modes,
        gradients=shared.gradients,
        frozen=shared.frozen,
    )
    return Part(old.signature, old.outline, old.digests, old.items, old.values, old.written, state)


def part_name(rank: int) -> str:
    return f"rank-{rank}.msgpack"


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
