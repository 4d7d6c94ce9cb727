"""The place in the data, as snapshots and checkpoints store it. See docs/formats/data-position.md."""

import msgspec

from closeranks.state.rng import RngState

Values = dict[str, bytes]
"""Encoded attributes or generator states, by their path from `data`."""


class ReplayError(RuntimeError):
    """The data does not come out as it did before."""


class WorkerState(msgspec.Struct, array_like=True, frozen=True):
    """A DataLoader's worker process, after a batch."""

    rng: RngState
    generators: Values
    dataset: bytes | None


class PassStart(msgspec.Struct, omit_defaults=True, frozen=True):
    """What a pass begins from. Until it has begun, `rng` is None and the rest is what is already settled."""

    number: int
    epochs: list[int | None] | None = None
    """What each part with `set_epoch` is given."""
    offset: int = 0
    """The samples of the pass that all ranks together had used before a change of size."""
    global_state: bytes | None = None
    """A stream's place before a change of size."""
    workers: dict[int, WorkerState] = {}
    """Where persistent workers ended the pass before."""
    states: dict[int, bytes] = {}
    """Of the parts that have a `state_dict`, by their index."""
    rng: RngState | None = None
    generators: Values = {}
    loader_generators: list[bytes] = []
    is_format1: bool = False
    """The run was begun by closeranks 0.1, and keeps drawing its random numbers as that did."""


class Anchor(msgspec.Struct, omit_defaults=True, frozen=True):
    """A point of a pass that a reader can start from."""

    drawn: int
    side_rng: RngState | None = None
    generators: Values = {}
    state: bytes | None = None
    workers: dict[int, WorkerState] = {}


class Order(msgspec.Struct, array_like=True, frozen=True):
    """What a sampler of the user's has given in this pass, with what workers have been handed in advance."""

    lead: int
    """How far the loader asks ahead. Under another, the checksum is of other items."""
    checksum: int


class DrawInputs(msgspec.Struct, array_like=True, frozen=True):
    """What this process held just before it drew a batch."""

    rng: RngState
    generators: Values
    attributes: Values


class Layout(msgspec.Struct, array_like=True, frozen=True):
    """How a rank takes its batches from an order that all ranks share."""

    replicas: int
    rank: int
    batch_size: int
    global_batch: int | None


class GlobalPlace(msgspec.Struct, array_like=True, frozen=True):
    """The place in terms that hold at any world size."""

    used: int
    """Samples of this pass, by all ranks together."""
    order: str
    """Equal where the samplers give the same order."""
    layout: Layout


class LoopLength(msgspec.Struct, array_like=True, frozen=True):
    """Of a loop whose steps are a whole number of passes."""

    steps: int
    passes: int
    counts_passes: bool = False
    """`steps` has changed with the loader's length, so the script means the passes."""


class AccelerateState(msgspec.Struct, omit_defaults=True):
    """Of a loader that Accelerate has prepared."""

    iteration: int
    given: int = 0
    """The batches that it has yielded or skipped in this pass."""
    is_at_end: bool = False
    remainder: int = -1
    syncs_gradients: bool = True
    padding: bytes | None = None
    """The first samples of the pass, with which a dispatcher fills up the last batch."""


class Position(msgspec.Struct, omit_defaults=True):
    start: PassStart
    drawn: int = 0
    """Batches of this pass."""
    has_ended: bool = False
    checksum: int = 0
    """Of the last one."""
    first_checksum: int | None = None
    is_checksum_format1: bool = False
    anchor: Anchor | None = None
    order: Order | None = None
    variables: dict[str, int] = {}
    """Checksums of what a stream in this process holds while it runs."""
    ahead: list[int] = []
    """Checksums of the batches that the stream had given beyond `drawn`. `variables` are from after them."""
    inputs: list[DrawInputs] = []
    """Of the last batches, oldest first."""
    start_attributes: Values = {}
    """As the pass began, of those that have changed since."""
    changes: list[tuple[int, Values]] = []
    """What the script has set in this pass, each with the number of batches before it."""
    settings: Values = {}
    """The present values of all that the script has ever set."""
    generators: Values = {}
    epochs: list[int | None] = []
    """What each part with `set_epoch` reports now."""
    state: bytes | None = None
    """The loader's present state, if it is in `state=`."""
    global_place: GlobalPlace | None = None
    global_state: bytes | None = None
    loop_length: LoopLength | None = None
    accelerate: AccelerateState | None = None
    loader_index: int = 0
    """Of a trainer that reads one loader after another."""
    loaders: list["Position"] = []
    """Of a trainer that reads several side by side. The other fields are then unused."""


SavedPosition = Position | bytes | None
"""Bytes are a position of format 1, in MessagePack."""
