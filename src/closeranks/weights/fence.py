"""The one place where a worker that may have lost its seat is kept from publishing."""

from collections.abc import Callable

may_publish: Callable[[], bool] = lambda: True  # noqa: E731
"""Asked before a publisher claims its rank, and before each version becomes visible.

It may block while the answer is unknown. False is final for that publisher, which raises Superseded.
"""
