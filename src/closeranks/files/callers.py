"""On whose behalf a call to the file system is made, by the frames above it."""

import sys
from functools import cache
from types import FrameType

from closeranks._util.imports import is_library

_EXEMPT = (
    "closeranks.",
    "dbm.",
    "multiprocessing.",
    "triton.",
    "torch._dynamo.",
    "torch._functorch.",
    "torch._inductor.",
    "torch.utils.cpp_extension.",
)
"""What these write are caches, sockets and closeranks' own files, which other processes read. A dbm
keeps an index of its files in memory; see `shelves`."""
_TRANSPARENT = (
    "closeranks._compat.accelerate.",
    "closeranks._util.imports.",
    "closeranks.demo.",
    "closeranks.files.",
    "closeranks.integrations.",
    "closeranks.launcher.bootstrap.",
    "closeranks.program.",
    "closeranks.state.discovery.maps.",
    "multiprocessing.pool.",
    "torch._dynamo.eval_frame.",
    "torch._dynamo.external_utils.",
)
"""These call the script's code, or are called in its place."""
_PLAIN_LIBRARIES = tuple(
    f"{name}."
    for name in """
    PIL bz2 closeranks._util.imports closeranks.files closeranks.program.readings
    closeranks.state.discovery.maps codecs genericpath glob gzip lzma numpy os pandas pathlib pyarrow
    safetensors shutil tarfile torch.jit torch.serialization zipfile
    """.split()  # noqa: SIM905
)
"""These do only what they are told. Another library may remember its files, and it does not go back."""


@cache
def _verdict(module: str, file: str) -> bool | None:
    name = module + "."
    if name.startswith(_TRANSPARENT):
        return None
    if name.startswith(_EXEMPT):
        return False
    return None if is_library(file) else True


def is_for_script(*, or_ours: bool = False) -> bool:
    """A library works for whoever called it, so the innermost frame that is not a library's decides."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (verdict := _verdict(module, frame.f_code.co_filename)) is not None:
            return verdict or (or_ours and module.startswith("closeranks."))
        frame = frame.f_back
    return True


def is_plain_call(also: tuple[str, ...] = ()) -> bool:
    """Whether only plain libraries, or those that `also` names, lie between it and the script."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if not is_library(frame.f_code.co_filename) and not module.startswith("closeranks."):
            return True
        if not module.startswith(_PLAIN_LIBRARIES) and not module.startswith(also):
            return False
        frame = frame.f_back
    return False


def is_called_by(*modules: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame is not None
