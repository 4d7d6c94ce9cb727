"""Conversion between an optimizer's state and a state dict of torch's stock shape. It never communicates."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from closeranks.optim.placement import described
from closeranks.optim.slots import HALVES, MASTER, OwnedSlot, Slot

ParamGroup = dict[str, Any]
Entries = dict[str, Any]


def pack(
    param_groups: Sequence[ParamGroup], slots: Mapping[Tensor, Slot], state: Mapping[Any, Entries]
) -> dict[str, Any]:
    packed_state: dict[Any, Entries] = {key: value for key, value in state.items() if isinstance(key, str)}
    packed_groups, index = [], 0
    for group in param_groups:
        packed_groups.append({**group, "params": list(range(index, index + len(group["params"])))})
        for parameter in group["params"]:
            slot = slots[parameter]
            entries = dict(state.get(parameter, {}))
            if slot.has_master and slot.working is not None:
                entries[MASTER] = slot.working
            # An empty entry for what another rank owns, as torch's helpers look up every parameter.
            if entries or slot.working is None:
                packed_state[index] = {key: slot.exported(key, value) for key, value in entries.items()}
            index += 1
    return {"state": packed_state, "param_groups": packed_groups}


def unpack(
    packed: Mapping[str, Any], param_groups: Sequence[ParamGroup], slots: Mapping[Tensor, Slot]
) -> dict[Any, Entries]:
    """This rank's entries by parameter, masters among them. It checks all, and changes nothing."""
    if not {"state", "param_groups"} <= packed.keys():
        raise ValueError(f"an optimizer's state dict has state and param_groups, and this has {list(packed)}")
    saved_sizes = [len(group["params"]) for group in packed["param_groups"]]
    sizes = [len(group["params"]) for group in param_groups]
    if saved_sizes != sizes:
        raise ValueError(f"the saved parameter groups have {saved_sizes} parameters, but ours have {sizes}")

    # Some formats turn the keys into text.
    saved = {str(key): entries for key, entries in packed["state"].items()}
    state: dict[Any, Entries] = {}
    for saved_group, group in zip(packed["param_groups"], param_groups, strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            entries, slot = saved.pop(str(key), None), slots[parameter]
            if slot.working is None or entries is None:
                continue
            if not entries and isinstance(slot, OwnedSlot):
                raise ValueError(
                    f"this rank updates {described(parameter)}, but the state dict comes from one that does "
                    "not. Load each rank's own, or load through torch.distributed.checkpoint."
                )
            state[parameter] = adopt(slot, entries, saved_group)
    return state | saved


def adopt(slot: Slot, entries: Mapping[str, Any], group: ParamGroup) -> Entries:
    """``entries``, which are ours or a stock optimizer's, as ``slot`` keeps them."""
    assert slot.working is not None
    on_device = bool(group.get("fused") or group.get("capturable"))
    adopted = {key: slot.imported(key, value, on_device=on_device) for key, value in entries.items()}
    if MASTER in adopted:
        if adopted[MASTER].shape != slot.working.shape:
            raise ValueError(
                f"the saved master has shape {list(entries[MASTER].shape)}, "
                f"but is for {described(slot.parameter)}"
            )
    elif slot.has_master:
        # A stock optimizer kept these in the parameter's 16 bits.
        for key, value in adopted.items():
            if isinstance(value, Tensor) and value.dtype in HALVES:
                adopted[key] = value.to(torch.float32)
    return adopted
