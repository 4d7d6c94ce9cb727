"""The one place where a worker that may have lost its seat is kept from publishing."""

from collections.abc import Callable

from closeranks.control.lease import holds_seat

may_publish: Callable[[], bool] = holds_seat
"""Asked before a publisher claims its rank, and before each version becomes visible.

It may block while the answer is unknown. False is final for that publisher, which raises Superseded.
"""
