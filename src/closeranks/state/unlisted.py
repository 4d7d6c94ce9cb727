"""A module's small buffers with `persistent=False`, which its state dict leaves out."""

from typing import Any, NamedTuple

from torch import Tensor, nn

_PREFIX = "~"


class _Buffer(NamedTuple):
    owner: nn.Module
    name: str
    original: Tensor
    version: int
    first_value: Tensor


class UnlistedBuffers:
    """Nearly all are constants, so one is copied only once it has been written.

    One that changes its shape is a cache, whose size the module keeps elsewhere, and is left alone.
    """

    def __init__(self, module: nn.Module, limit: int) -> None:
        self._buffers = {
            f"{_PREFIX}{prefix}.{name}": _Buffer(
                owner, name, buffer, buffer._version, buffer.detach().clone()
            )
            for prefix, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if name in owner._non_persistent_buffers_set
            and type(buffer) is Tensor
            and not (buffer.is_meta or buffer.is_sparse or buffer.is_inference())
            and buffer.nbytes <= limit
        }
        self.is_empty = not self._buffers

    def _same_shaped(self) -> list[tuple[str, _Buffer, Tensor]]:
        found = [(key, b, getattr(b.owner, b.name)) for key, b in self._buffers.items()]
        return [
            (key, b, now) for key, b, now in found if now is not None and now.shape == b.first_value.shape
        ]

    def changed(self) -> dict[str, Tensor]:
        return {
            key: now
            for key, b, now in self._same_shaped()
            if now is not b.original or now._version != b.version
        }

    def restore(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns the rest of `saved`."""
        changed = self.changed()
        for key, buffer, now in self._same_shaped():
            if key in saved or key in changed:
                now.detach().copy_(saved.get(key, buffer.first_value))
        return {key: value for key, value in saved.items() if not key.startswith(_PREFIX)}
