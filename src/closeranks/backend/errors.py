"""What the backend raises."""

from torch.distributed import DistBackendError


class FaultError(DistBackendError):
    """A collective did not complete, because a rank was lost or the connection to it failed.

    `with step:` and `with job.pause():` absorb it.
    """
