"""Ranks as people read them: `ranks 0-3, 8`."""

from collections.abc import Iterable

from closeranks.recorder.records import spans_of


def format_ranks(ranks: Iterable[int], *, most: int = 8) -> str:
    """At most `most` ranges, and then a count of the rest."""
    ordered = sorted(set(ranks))
    strides = spans_of(ordered)
    if 0 < len(strides) <= min(3, most) and all(count > 4 and step > 1 for _, count, step in strides):
        return "; ".join(
            f"{first}, {first + step}, ..., {first + (n - 1) * step}" for first, n, step in strides
        )
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    rest = sum(last - first + 1 for first, last in runs[most:])
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int], *, most: int = 8) -> str:
    distinct = set(ranks)
    if not distinct:
        return "no rank"
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranks(distinct, most=most)}"
