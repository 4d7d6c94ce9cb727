"""Fully sharded data parallelism, block by block."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from closeranks.groups import Groups, log_config, resolve_groups

_Module = TypeVar("_Module", bound=nn.Module)
_LISTS = (nn.ModuleList, nn.ModuleDict)
"""They have no forward, so FSDP2 cannot hook them."""


def shard(
    module: _Module,
    *,
    groups: Groups | None = None,
    blocks: Iterable[nn.Module | type[nn.Module]] | None = None,
    symmetric_memory: bool = False,
    **options: Any,
) -> _Module:
    """Apply stock `fully_shard`, in place, to each block and then to `module`. Other keywords go to it.

    `blocks` lists submodules, or their classes. By default they are the model's repeated layers. A submodule
    that is sharded already stays as it is. As with `fully_shard`, every rank must have built the same
    weights, or have built them on the meta device; make the optimizer afterwards.
    """
    from torch.distributed.fsdp import FSDPModule, fully_shard  # It takes half a second to import.

    if not isinstance(module, nn.Module):
        raise TypeError(f"cr.shard takes an nn.Module, not a {type(module).__name__}")
    groups = resolve_groups(groups, "dp_replicate", "dp_shard_cp", owner="cr.shard")
    if "mesh" in options:
        raise TypeError("cr.shard takes its mesh from groups=, not from mesh=")
    if isinstance(module, FSDPModule):
        raise ValueError(f"this {type(module).__name__} is sharded already")
    chosen = set(_repeated_blocks(module) if blocks is None else _given_blocks(module, blocks))
    named = [(n, m) for n, m in module.named_modules() if m in chosen and not isinstance(m, FSDPModule)]
    config = {"module": type(module).__name__, "blocks": [name for name, _ in named]}
    log_config("shard", config | {"symmetric_memory": symmetric_memory} | options, groups=groups)

    mesh = groups.fsdp_mesh()
    inner_first = [block for _, block in sorted(named, key=lambda pair: -pair[0].count("."))]
    for part in (*inner_first, module):
        fully_shard(part, mesh=mesh, **options)
    if symmetric_memory:
        from closeranks.backend.symmetric.fsdp import use_symmetric_memory

        use_symmetric_memory([*inner_first, module], groups.dp_shard_cp)
    return module


def _repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """A block with a weight that is also used outside it is left to the root, which holds both uses."""
    uses = _uses(root)
    return [block for block in _repeats_in(root) if not _is_tied(block, uses)]


def _repeats_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a container that share their class with another."""
    members = list(_members(module))
    kinds: Counter[type] = Counter()
    if isinstance(module, (nn.Sequential, *_LISTS)):
        # Changing a sharded layer's output in place can drop the hook that gathers it for the backward.
        has_in_place = any(getattr(member, "inplace", False) for member in members)
        kinds.update(type(member) for member in members if _has_matrix(member) and not has_in_place)
    for member in members:
        if kinds[type(member)] > 1 and _has_matrix(member):
            yield member
        else:
            yield from _repeats_in(member)


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, _LISTS) and isinstance(child, _LISTS):
            yield from _members(child)
        else:
            yield child


def _has_matrix(module: nn.Module) -> bool:
    """A normalisation layer is not worth a collective of its own."""
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and any(parameter.dim() > 1 for parameter in module.parameters())


def _uses(module: nn.Module) -> Counter[int]:
    """How many distinct layers hold each parameter."""
    return Counter(id(p) for layer in module.modules() for p in layer.parameters(recurse=False))


def _is_tied(block: nn.Module, uses: Counter[int]) -> bool:
    return any(uses[parameter] > count for parameter, count in _uses(block).items())


def _given_blocks(root: nn.Module, blocks: Iterable[nn.Module | type[nn.Module]]) -> list[nn.Module]:
    if isinstance(blocks, type | str) or not isinstance(blocks, Iterable):
        raise TypeError(f"blocks= must be a list of submodules or of their classes, not {blocks!r}")
    names: dict[nn.Module, str] = {layer: name for name, layer in root.named_modules() if layer is not root}
    found: list[nn.Module] = []
    for block in blocks.values() if isinstance(blocks, nn.ModuleDict) else blocks:
        if not isinstance(block, nn.Module | type):
            raise TypeError(f"blocks= holds {block!r}, which is neither a module nor a class")
        kind = block if isinstance(block, type) else type(block)
        matches = [m for m in names if (isinstance(m, block) if isinstance(block, type) else m is block)]
        if not matches:
            raise ValueError(f"blocks= names a {kind.__name__} that is not inside this {type(root).__name__}")
        found += matches
    uses = _uses(root)
    for block in found:
        if _is_tied(block, uses):
            raise ValueError(
                f"the block {names[block]} shares a weight with a layer outside it. Leave it out of blocks=."
            )
    return found
