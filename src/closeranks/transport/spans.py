"""Lists of byte ranges, as arrays with one range a row, so that thousands cost no Python loop.

The last column is always the length. The columns before it are positions that advance together,
such as (destination address, source address, length).
"""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from . import cuda

Spans = NDArray[np.int64]


def merged(spans: Spans) -> Spans:
    """Join each row to the one before it where it continues that one in every column."""
    if len(spans) < 2:
        return spans
    follows = (spans[1:, :-1] == spans[:-1, :-1] + spans[:-1, -1:]).all(axis=1)
    starts = np.flatnonzero(np.concatenate(([True], ~follows)))
    result: Spans = spans[starts]
    result[:, -1] = np.add.reduceat(spans[:, -1], starts)
    return result


def chunks(spans: Spans, max_bytes: int, max_rows: int, *, fixed: int = 0) -> Iterator[Spans]:
    """Cut into pieces within both limits, splitting rows. The first ``fixed`` columns are labels."""
    spans = spans[spans[:, -1] > 0]
    ends = np.cumsum(spans[:, -1])
    position, total = 0, int(ends[-1]) if len(ends) else 0
    while position < total:
        first = int(np.searchsorted(ends, position, side="right"))
        stop = min(position + max_bytes, int(ends[min(first + max_rows, len(ends)) - 1]))
        last = int(np.searchsorted(ends, stop, side="left"))
        chunk = spans[first : last + 1].copy()
        done = position - int(ends[first] - spans[first, -1])
        chunk[0, fixed:-1] += done
        chunk[0, -1] -= done
        chunk[-1, -1] -= int(ends[last]) - stop
        yield chunk
        position = stop


def copy(spans: Spans, device: int | None) -> None:
    """Copy (destination, source, length) rows. ``device`` is None if all are in host memory."""
    rows = merged(spans).tolist()
    if device is not None:
        cuda.copy(rows, device)
        return
    for destination, source, length in rows:
        ctypes.memmove(destination, source, length)


def _packed(spans: Spans, address: int) -> Spans:
    return address + np.cumsum(spans[:, 1]) - spans[:, 1]


def gather(address: int, spans: Spans, device: int | None) -> None:
    """Copy (address, length) rows to ``address``, one after the other."""
    copy(np.column_stack((_packed(spans, address), spans)), device)


def scatter(address: int, spans: Spans, device: int | None) -> None:
    """Fill (address, length) rows from the bytes at ``address``."""
    copy(np.column_stack((spans[:, 0], _packed(spans, address), spans[:, 1])), device)
