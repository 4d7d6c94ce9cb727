"""Between the state that a running job holds and what schema.py stores. No other file knows both."""

from typing import Any

import msgspec

from closeranks.checkpoint import schema
from closeranks.state import codec
from closeranks.state.data.position import Position, SavedPosition
from closeranks.state.protected import LoopEnd, RankState, ReplicatedState, SmallState
from closeranks.state.rng import RngState
from closeranks.tensors.layouts import Layout


def stored_state(small: SmallState) -> schema.State:
    found = {"changes": small.own.found, "unrestorable": small.unrestorable.encode(errors="replace")}
    return schema.State(
        entries=small.own.entries,
        replicated_entries=small.shared.entries,
        rng=_stored_rng(small.own.generators),
        loader_rngs=small.own.loaders,
        **_stored_position(small.own.position),
        modes=small.shared.modes,
        gradients=small.shared.gradients,
        frozen=small.shared.frozen,
        found={key: data for key, data in found.items() if data},
        earlier_loops=[
            schema.LoopEnd(end.steps, _stored_rng(end.generators), end.found, end.reads)
            for end in small.own.earlier_loops
        ],
    )


def live_state(state: schema.State) -> SmallState:
    found = state.found.get("changes", b"")
    ends = [LoopEnd(end.steps, _live_rng(end.rng), end.changes, end.reads) for end in state.earlier_loops]
    return SmallState(
        RankState(state.entries, _live_rng(state.rng), _live_position(state), state.loader_rngs, found, ends),
        ReplicatedState(state.replicated_entries, state.modes, state.gradients, state.frozen),
        state.found.get("unrestorable", b"").decode(),
    )


def stored_outline(outline: codec.Outline) -> schema.Outline:
    layouts = [schema.Layout(each.dtype, each.shape, each.strides, each.on_cpu) for each in outline.layouts]
    return schema.Outline(outline.tree, layouts)


def live_outline(outline: schema.Outline) -> codec.Outline:
    layouts = [Layout(each.dtype, each.shape, each.strides, each.on_cpu) for each in outline.layouts]
    return codec.Outline(outline.tree, layouts)


def _stored_rng(rng: RngState) -> schema.Rng:
    return schema.Rng(rng.python, rng.python_gauss, rng.numpy, rng.cpu, rng.device, rng.is_synchronised)


def _live_rng(rng: schema.Rng) -> RngState:
    return RngState(rng.python, rng.python_gauss, rng.numpy, rng.cpu, rng.device, rng.is_synchronised)


def _stored_position(position: SavedPosition) -> dict[str, Any]:
    if isinstance(position, Position):
        return {"data": msgspec.msgpack.encode(position)}
    return {"position": position and msgspec.msgpack.decode(position, type=schema.DataPosition)}


def _live_position(state: schema.State) -> SavedPosition:
    if state.data is not None:
        return msgspec.msgpack.decode(state.data, type=Position)
    return None if state.position is None else msgspec.msgpack.encode(state.position)
