"""Where torch keeps state that no state dict shows, and which of its attributes are only plumbing."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from closeranks._compat.dtensors import is_dtensor

LoaderIterator = _BaseDataLoaderIter
MEMBERS = frozenset({"_modules", "_parameters", "_buffers"})
"""The dicts in which a module keeps what reads as its attributes."""
COMM_HOOKS = "_comm_hooks"

_PLUMBING: dict[type, frozenset[str]] = {
    DistributedDataParallel: frozenset(
        {
            "require_forward_param_sync",
            "modules_buffers",
            "named_module_buffers",
            "_has_rebuilt_buckets",
            "_lazy_init_ran",
            "_static_graph_delay_allreduce_enqueued",
            "_authoritative_rank",
            "_sync_module_buffers",
            "_join_config",
            COMM_HOOKS,
        }
    ),
    Optimizer: frozenset({"grad_scale", "found_inf", "_opt_called", "_warned_capturable_if_run_uncaptured"}),
    torch.amp.GradScaler: frozenset({"_per_optimizer_states"}),
    DataLoader: frozenset(
        {"_iterator", "next_iter_state", "_initial_iter_for_state_dict", "_IterableDataset_len_called"}
    ),
}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_FSDP_SWITCHES = (
    "reduce_grads",
    "all_reduce_grads",
    "reshard_after_backward",
    "gradient_divide_factor",
    "force_sum_reduction_for_comms",
    "reduce_scatter_unused_params",
    "reduce_scatter_max_input_buffers",
    "unshard_in_backward",
    "unshard_async_op",
    "_all_reduce_hook",
)


def plumbing_of(kind: type) -> frozenset[str]:
    if any(base.__module__ == "datasets.iterable_dataset" for base in kind.__mro__):
        return frozenset({"_state_dict"})  # The running generators write to it, and would not see a copy.
    return frozenset().union(*(names for base, names in _PLUMBING.items() if issubclass(kind, base)))


def batches_drawn(iterator: Any) -> int:
    return int(iterator._num_yielded)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """With those that are None."""
    return dict(module._buffers)


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def scripted_members(module: Any) -> dict[str, Any]:
    """A TorchScript module keeps them in C++. Lists and dicts are left out, since each read copies them."""
    names = [
        "training",
        *(module._concrete_type.get_attributes() if hasattr(module, "_concrete_type") else ()),
    ]
    found = {name: module._c.getattr(name) for name in names if module._c.hasattr(name)}
    members = {
        name: each for name, each in found.items() if isinstance(each, Tensor | int | float | str | None)
    }
    return members | dict([*module._parameters.items(), *module._buffers.items(), *module._modules.items()])


def set_scripted_members(module: Any, members: dict[str, Any]) -> None:
    now = scripted_members(module)
    for name, member in members.items():
        if now.get(name) is not member:
            setattr(module, name, member)


def saved_buffers_of(module: nn.Module) -> dict[str, Tensor]:
    """Those of its own that a state dict holds."""
    buffers = module.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name not in module._non_persistent_buffers_set}


def has_state_dict_hooks(owner: Any) -> bool:
    """Whether code other than torch's runs in the `state_dict` of a module or an optimizer."""
    if not isinstance(owner, nn.Module):
        hooks = [vars(owner).get(f"_optimizer_state_dict_{when}_hooks") for when in ("pre", "post")]
        return any(hooks) or not is_torchs(owner.state_dict)
    for layer in owner.modules():
        kind = type(layer)
        methods = [kind.state_dict, kind._save_to_state_dict, kind.get_extra_state]
        hooks = [*layer._state_dict_hooks.values(), *layer._state_dict_pre_hooks.values()]
        if not all(map(is_torchs, [*methods, *hooks])):
            return True
    return False


def is_torchs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def takes_step_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def is_leaf(tensor: Tensor) -> bool:
    """Asking raises for some views once their base is updated, as for `to_local()` of a weight."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def autograd_fields(tensor: Tensor) -> dict[str, Any]:
    """Empty for most tensors."""
    if not is_leaf(tensor):
        return {}
    fields: dict[str, Any] = {}
    for name in _TENSOR_HOOKS:
        if hooks := getattr(tensor, name):
            fields[name] = hooks
    if tensor.requires_grad:
        fields["requires_grad"] = True
    if (gradient := tensor.grad) is not None:
        fields["grad"] = gradient
    return fields


def set_autograd_fields(tensor: Tensor, fields: dict[str, Any]) -> None:
    if not is_leaf(tensor):
        return
    if tensor.requires_grad != fields.get("requires_grad", False):
        tensor.requires_grad_(not tensor.requires_grad)
    gradient = fields.get("grad")  # That of a checkpoint may be of a weight that is laid out otherwise.
    fits = gradient is not None and (gradient.shape, is_dtensor(gradient)) == (
        tensor.shape,
        is_dtensor(tensor),
    )
    tensor.grad = gradient if fits else None
    for name in _TENSOR_HOOKS:
        hooks = getattr(tensor, name)
        if name in fields and fields[name] is not hooks:
            setattr(tensor, name, fields[name])
        elif name not in fields and hooks:
            hooks.clear()


def is_fsdp(kind: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(kind, fsdp.FSDPModule)


def _fsdp_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_switches(module: Any) -> dict[str, Any]:
    """What the `set_` methods of one FSDP2 module change."""
    state = module._get_fsdp_state()
    switches: dict[str, Any] = {"is_last_backward": state._state_ctx.is_last_backward}
    for group in _fsdp_groups(state)[:1]:
        switches |= {name: getattr(group, name) for name in _FSDP_SWITCHES if hasattr(group, name)}
        # Left to itself, the root stops resharding in its first forward. That is no change of the script's.
        is_chosen = not state._auto_reshard_after_forward
        switches["reshard_after_forward"] = group.post_forward_mesh_info is not None if is_chosen else None
    for way in ("forward", "backward"):
        for place, other in enumerate(getattr(state, f"_states_to_{way}_prefetch")):
            switches[f"{way}_prefetch_{place}"] = other._modules[0]
    return switches


def set_fsdp_switches(module: Any, switches: dict[str, Any]) -> None:
    state = module._get_fsdp_state()
    reshards = switches.get("reshard_after_forward")
    if reshards != fsdp_switches(module).get("reshard_after_forward"):
        module.set_reshard_after_forward(not state._is_root if reshards is None else reshards, recurse=False)
        state._auto_reshard_after_forward = reshards is None
    state._state_ctx.is_last_backward = switches["is_last_backward"]
    for group in _fsdp_groups(state):
        vars(group).update({name: switches[name] for name in _FSDP_SWITCHES if name in switches})
    for way in ("forward", "backward"):
        places = sorted(
            int(name.rpartition("_")[2]) for name in switches if name.startswith(f"{way}_prefetch")
        )
        getattr(module, f"set_modules_to_{way}_prefetch")([switches[f"{way}_prefetch_{n}"] for n in places])


def _fsdp_modules() -> Iterator[Any]:
    if "torch.distributed.fsdp" in sys.modules:
        from torch.distributed._composable_state import _module_state_mapping

        yield from (layer for layer in list(_module_state_mapping) if is_fsdp(type(layer)))


def reshard_all() -> None:
    """After a forward with no backward, a module's parameters are still the gathered ones."""
    for module in _fsdp_modules():
        module.reshard()


def has_unreduced_gradients() -> bool:
    """Whether FSDP2 holds gradients of a backward pass under `set_requires_gradient_sync(False)`."""
    groups = [group for module in _fsdp_modules() for group in _fsdp_groups(module._get_fsdp_state())]
    return any(group._partial_reduce_output is not None for group in groups) or any(
        parameter.unsharded_accumulated_grad is not None
        or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        for parameter in group.fsdp_params
    )


def global_hooks() -> dict[str, Any]:
    """The dicts of hooks that apply to every module, or to every optimizer."""
    members = vars(modules) | vars(optimizers)
    return {name: hooks for name, hooks in members.items() if name.startswith("_global_") and "hooks" in name}


def next_hook_id() -> int:
    return RemovableHandle.next_id


def set_next_hook_id(number: int) -> None:
    RemovableHandle.next_id = number


Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def precision_switches() -> dict[str, Switch]:
    """The settings behind `fp32_precision` and `allow_tf32`. Setting a general one resets those after it."""
    places = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    places += [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
    return {
        f"fp32_precision of {backend} {op}": (
            partial(torch._C._get_fp32_precision_getter, backend, op),
            partial(torch._C._set_fp32_precision_setter, backend, op),
        )
        for backend, op in places
    }


def without_values(kind: Any, like: Tensor) -> Any:
    """A tensor of this subclass that has a shape and no memory."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


def call_plainly(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """From a `__torch_function__`, as if no argument had one."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)
