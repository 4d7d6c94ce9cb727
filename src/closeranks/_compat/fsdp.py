"""Puts FSDP2 back between two iterations, wherever it was cut short."""

import sys
from typing import Any


def forget_iteration() -> None:
    """Drop gathered weights, prefetches and partial gradients, so that a survivor stands as a newcomer does.

    That goes for every sharded module of the process: a frozen teacher need not be in `state=`.

    torch's `reset_iter_state` is missing in 2.11. In 2.13 it keeps the gradients of gathered weights,
    which the next backward would add to, and it waits on collectives that may have failed.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    from torch.distributed._composable_state import _module_state_mapping

    modules = [layer for layer in list(_module_state_mapping) if isinstance(layer, fsdp.FSDPModule)]
    states = {
        id(state): state for module in modules if (state := module._get_fsdp_state())._is_root is not None
    }
    for state in states.values():
        _forget_state(state)
    for module in modules:
        if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        module.reshard()


def _forget_state(state: Any) -> None:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    state._comm_ctx.post_forward_order.clear()
    _drop(state._comm_ctx, "all_gather_state", "reduce_scatter_state")
    for group in filter(None, groups):
        group._training_state = idle
        group._post_forward_indices.clear()
        _drop(group, "_all_gather_result", "_partial_reduce_output", "_all_reduce_state")
        _drop(group, "_post_reduce_event", "_reshard_after_forward_event")
        group._to_sharded()
        for parameter in group.fsdp_params:
            _drop(parameter, "unsharded_accumulated_grad", "grad_offload_event")
            if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
                gathered.grad = None


def _drop(owner: Any, *names: str) -> None:
    """Some are missing in some versions of torch, or are properties."""
    vars(owner).update(dict.fromkeys(vars(owner).keys() & set(names)))
