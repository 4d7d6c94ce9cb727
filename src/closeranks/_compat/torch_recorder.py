"""Dumps torch's own flight recorder, for a script that does not use our backend."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch._C import _distributed_c10d as native


def _dumpers() -> Iterator[tuple[Callable[[], bytes], Callable[[], bytes]]]:
    """Each recorder's JSON and pickle forms. The device's comes first, since that is where a job trains."""
    c10d: Any = native
    for name in ("_dump_nccl_trace", "_dump_xccl_trace"):
        if hasattr(c10d, name) and hasattr(c10d, f"{name}_json"):
            yield getattr(c10d, f"{name}_json"), getattr(c10d, name)
    if "backend" in (c10d._dump_fr_trace.__doc__ or "").partition("\n")[0]:  # One recorder for each name.
        for backend in ("nccl", "nccl2", "xccl"):
            yield (
                partial(c10d._dump_fr_trace_json, backend=backend),
                partial(c10d._dump_fr_trace, backend=backend),
            )
    yield c10d._dump_fr_trace_json, c10d._dump_fr_trace


def dump(path: Path) -> None:
    """Write the first recorder that holds anything. An empty one shows a rank that is alive and idle."""
    dumpers = list(_dumpers())
    for as_json, as_pickle in dumpers:
        if json.loads(as_json()).get("entries") or as_pickle is dumpers[-1][1]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(as_pickle())
            return
