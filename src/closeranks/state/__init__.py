"""What a job must not lose: how it is captured, where it is kept, and how it is put back.

Each entry of `state=` has a *small* part, copied on every step, and a *bulk* part, which on a healthy step
is only watched for changes. See `entries`.
"""

from closeranks.state.marks import Replicated, Sharded

__all__ = ["Replicated", "Sharded"]
