"""Which names read global group state, and which emit a fallback warning."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import translate
from functools import lru_cache

from closeranks.checker.values import DYNAMIC


@dataclass(frozen=True)
class Rule:
    """Names matching `pattern` read global state: always, or only when `keyword` gives no group."""

    pattern: str
    keyword: str | None = None
    position: int | None = None
    warned: bool = False


_TORCH_GROUP_POSITIONS = {
    0: "barrier monitored_barrier get_rank get_world_size get_process_group_ranks get_global_rank "
    "get_group_rank _coalescing_manager",
    1: "nn.all_gather",
    2: "all_gather all_gather_coalesced all_gather_into_tensor all_gather_object all_gather_single "
    "_all_gather_base all_reduce all_reduce_coalesced all_to_all broadcast broadcast_object_list "
    "send recv isend irecv send_object_list recv_object_list "
    "nn._all_gather_base nn.all_reduce nn.all_to_all nn.broadcast nn.gather nn.scatter",
    3: "gather gather_object gather_into_tensor gather_single scatter scatter_object_list reduce "
    "reduce_scatter reduce_scatter_single reduce_scatter_tensor _reduce_scatter_base P2POp "
    "nn.reduce nn.reduce_scatter",
    4: "all_to_all_single nn.all_to_all_single",
    None: DYNAMIC,
}
_TORCH_DEFAULT_GROUP = ("group.WORLD", "GroupMember.WORLD", "_get_default_group", "_world.default_pg")
_PARALLEL_STATE = ("get_*", "is_*_stage", "is_rank_in_*", "is_inside_*", "is_pipeline_*", "has_*", "_[A-Z]*")
_COMPONENTS = ("replicate", "shard", "optim.*Optimizer")

MPU_GROUPS = "megatron.core.process_groups_config.ProcessGroupCollection.use_mpu_process_groups"

BUILT_IN = (
    *(
        Rule(f"torch.distributed.{name}", "group", position)
        for position, listed in _TORCH_GROUP_POSITIONS.items()
        for name in listed.split()
    ),
    *(Rule(f"torch.distributed.{name}") for name in _TORCH_DEFAULT_GROUP),
    *(Rule(f"megatron.core.parallel_state.{name}") for name in (*_PARALLEL_STATE, DYNAMIC)),
    Rule(MPU_GROUPS),
    Rule("closeranks.resolve_groups", warned=True),
    Rule("closeranks.groups.fallback._current"),
    *(Rule(f"closeranks.{name}", "groups", warned=True) for name in _COMPONENTS),
)
_NOT_READS = ("megatron.core.parallel_state.get_nccl_options",)
_WARNINGS = (
    "closeranks.GroupFallbackWarning",
    "megatron.core.process_groups_config.ProcessGroupFallbackWarning",
    "megatron.core.process_groups_config.warn_global_process_group_fallback",
    "megatron.core.process_groups_config.global_process_group_fallback",
)

# Other spellings of the same objects, in packages whose source is usually not among the files checked.
_SPELLINGS = [
    (re.compile(rf"^{pattern}(?=\.|$)"), replacement)
    for pattern, replacement in (
        (r"torch\.distributed\.distributed_c10d", "torch.distributed"),
        (r"torch\.distributed\.nn\.functional", "torch.distributed.nn"),
        (r"megatron(\.core|\.training|\.legacy)?\.(mpu|parallel_state)", "megatron.core.parallel_state"),
        (r"megatron\.[\w.]+\.ProcessGroupCollection", MPU_GROUPS.rpartition(".")[0]),
        (r"closeranks\.groups(?:\.\w+)?\.(resolve_groups|GroupFallbackWarning)", r"closeranks.\1"),
        (r"closeranks\.training(?:\.\w+)?\.(replicate|shard)$", r"closeranks.\1"),
    )
]


@lru_cache(maxsize=256)
def canonical(dotted: str) -> str:
    """The one spelling under which an object is reported."""
    if dotted.startswith(("torch.distributed.", "megatron.", "closeranks.")):
        for pattern, replacement in _SPELLINGS:
            dotted = pattern.sub(replacement, dotted)
    return dotted


def _matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Shell patterns in which `*` does not cross a dot. The group that matched gives the pattern's index."""
    parts = (translate(canonical(pattern).replace(".", "/")) for pattern in patterns)
    return re.compile("|".join(f"({part.replace('.*', '[^/]*')})" for part in parts) or "(?!)")


class Rules:
    """The built-in rules and a project's own. All names given to it are canonical."""

    def __init__(self, extra: Iterable[Rule] = (), warnings: Iterable[str] = (), ignore: Iterable[str] = ()):
        self._rules = (*extra, *BUILT_IN)
        warnings = (*warnings, *_WARNINGS)
        patterns = [rule.pattern for rule in self._rules]
        self._reads = _matcher(patterns)
        self._warnings = _matcher(warnings)
        self._ignored = _matcher((*ignore, *_NOT_READS))
        split = [canonical(pattern).split(".") for pattern in (*patterns, *warnings)]
        self._owners = _matcher({".".join(parts[:n]) for parts in split for n in range(1, len(parts))})
        self.packages = frozenset(parts[0] for parts in split)
        self._any_package = not all(package.isidentifier() for package in self.packages)
        # A file that holds none of these words cannot define a helper that warns.
        self.warning_words = tuple(re.split(r"[.*?\]]", name.rstrip("*"))[-1] for name in warnings)

    def read_by(self, dotted: str) -> Rule | None:
        path = dotted.replace(".", "/")
        match = self._reads.match(path)
        if match is None or match.lastindex is None or self._ignored.match(path):
            return None
        return self._rules[match.lastindex - 1]

    def is_warning(self, dotted: str) -> bool:
        return self._warnings.match(dotted.replace(".", "/")) is not None

    def is_owner(self, dotted: str) -> bool:
        """Whether this is a module or class through which an accessor or a warning can be reached."""
        return self._owners.match(dotted.replace(".", "/")) is not None

    def covers(self, package: str) -> bool:
        """Whether any rule is about something in this top package."""
        return package in self.packages or (self._any_package and self.is_owner(package))

    def knows(self, dotted: str) -> bool:
        return self.read_by(dotted) is not None or self.is_warning(dotted) or self.is_owner(dotted)

    def exports(self, module: str, name: str) -> bool:
        """Whether a star import of `module`, whose source is not at hand, brings in a known `name`."""
        dotted = canonical(f"{module}.{name}")
        rule = self.read_by(dotted)
        if rule is not None and "*" in rule.pattern and self.read_by(f"torch.distributed.{name}"):
            return False  # `get_*` is a guess, and `get_rank` is known to be torch's
        return self.knows(dotted)
