"""Large state in a form that another thread can read while the step runs.

Taking it apart costs tens of microseconds a tensor. On the step's own thread a device would idle meanwhile.
"""

from typing import Any

from torch import Tensor, nn

from closeranks._compat.dtensors import local_of
from closeranks.state import codec
from closeranks.state.entries import ModuleEntry, OptimizerEntry
from closeranks.state.protected import ProtectedState

_VOLATILE_BYTES = 1 << 18
_PLAIN = (int, float, bool, str, type(None))


def steady_contents(state: ProtectedState) -> dict[str, Any]:
    """What `ProtectedState.bulk` flattens, with the live tensors, in containers that nothing else changes."""
    contents = {}
    for name, entry in state.entries.items():
        if isinstance(entry, ModuleEntry):
            # Detaching each DTensor would take longer than all the rest.
            contents[name] = held = entry.value.state_dict(keep_vars=True)
            held.update(
                {key: _steady(item) for key, item in held.items() if not isinstance(item, nn.Parameter)}
            )
        elif isinstance(entry, OptimizerEntry):
            contents[name] = _private(entry.bulk())
        elif entry.has_bulk:
            contents[name] = _rebuilt(entry.bulk())
    return contents


def _steady(value: Any) -> Any:
    """A forward may change a small buffer, and even move its memory, so that is copied at once."""
    if not isinstance(value, Tensor):
        return _private(value)
    is_small = local_of(value) is value and value.numel() * value.element_size() <= _VOLATILE_BYTES
    return value.detach().clone() if is_small else value


def _private(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _private(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(_private, value))
    return value if kind in _PLAIN or isinstance(value, Tensor) else _rebuilt(value)


def _rebuilt(value: Any) -> Any:
    outline, tensors = codec.flatten(value)
    return codec.rebuild(outline.tree, tensors)
