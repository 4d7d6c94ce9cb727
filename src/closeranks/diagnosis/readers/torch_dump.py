"""Reads one dump of PyTorch's flight recorder, format 2.x."""

from collections import Counter
from itertools import count
from typing import Any

from closeranks.diagnosis.calls import Call, fingerprint
from closeranks.diagnosis.errors import UnusableError
from closeranks.diagnosis.model import OPEN_OPS, RECENT_OPS, Lane, Op, State, Trace
from closeranks.diagnosis.readers import fields, limits
from closeranks.diagnosis.readers.fields import Entry, Signature, integer, text
from closeranks.diagnosis.readers.lanes import LaneBuilder


def is_dump(data: Any) -> bool:
    if isinstance(data, list):  # The first recorder wrote a bare list.
        return bool(data) and isinstance(data[0], dict) and "profiling_name" in data[0]
    return isinstance(data, dict) and (
        "pg_config" in data or ("version" in data and ("entries" in data or "pg_status" in data))
    )


def read_dump(data: Any) -> Trace:
    """The trace has no rank yet: a dump does not say whose it is."""
    try:
        version = "0" if isinstance(data, list) else text(data.get("version", "2"))
        if version.partition(".")[0] != "2":
            raise UnusableError(f"it has dump format {version[:20]}, and closeranks reads formats 2.x")
        return _Dump(data).trace()
    except UnusableError:
        raise
    except KeyError as error:
        raise UnusableError(f"the dump lacks the field {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise UnusableError(f"the dump is damaged ({str(error)[:100]})") from None


def _state(entry: Entry) -> State:
    if entry["state"] == "completed":
        return State.DONE
    return State.RETURNED if entry.get("retired") else State.PENDING


class _Dump:
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.entries: list[Entry] = data.get("entries") or []
        config = data.get("pg_config") or {}
        if len(self.entries) > limits.DUMP_ENTRIES or len(config) > limits.GROUPS:
            raise UnusableError(
                f"it is past the limit of {limits.DUMP_ENTRIES} entries or {limits.GROUPS} groups"
            )
        self.signatures = fields.signatures(self.entries)
        self.counters = {
            integer(key): (
                integer(row["last_enqueued_collective"]),
                integer(row["last_completed_collective"]),
            )
            for key, row in (data.get("pg_status") or {}).items()
        }
        self.world_size = 0
        self.lanes: dict[str, LaneBuilder] = {}
        for name, group in config.items():
            ranks = group["ranks"]
            spans = fields.members(ranks if isinstance(ranks, str) else str(list(map(integer, ranks))))
            for first, size, step in spans:
                self.world_size = max(self.world_size, first + 1, first + (size - 1) * step + 1)
            if name != "":  # Gloo before torch 2.16 files one group, without a name.
                lane = Lane(text(name), text(group.get("desc", "")), spans)
                self.lanes[name] = LaneBuilder(len(self.lanes), lane)
        self.whole = self._is_whole()
        self.closers: dict[int, Entry] = {}
        """For a member of a batch, by index, the entry that carries the batch's state."""
        self.dropped: set[int] = set()

    def _is_whole(self) -> bool:
        if not self.entries:
            return all(enqueued < 0 for enqueued, _ in self.counters.values())
        first, last = self.entries[0].get("record_id"), self.entries[-1].get("record_id")
        return first == 0 and last == len(self.entries) - 1

    def trace(self) -> Trace:
        distinct = self._distinct()
        if any(signature.call.name.endswith("coalesced") for signature in distinct):
            self._join_batches()
            distinct = self._distinct()
        if not self.whole and any(signature.is_p2p for signature in distinct):
            self._close_orphans()
        kept, numbers = self._scan()
        ops = [self._op(index, numbers.get(index, 0)) for index in sorted(kept)]
        library = self.signatures[-1].library if self.signatures else ""
        version = self.data.get("comm_lib_version") or self.data.get("nccl_version") or ""
        return Trace(
            world_size=self.world_size,
            lanes=[builder.finish() for builder in self.lanes.values()],
            ops=ops,
            calls={each.fingerprint: each.call for each in distinct if not each.is_p2p},
            counters=self.counters,
            whole=self.whole,
            hides_p2p=library == "gloo" and any(self._hides_p2p(self.entries[index]) for index in kept),
            first_ns=integer(self.entries[0].get("time_created_ns") or 0) if self.entries else 0,
            library=f"{library} {text(version)}".strip() if library else "",
        )

    def _distinct(self) -> list[Signature]:
        return list(dict(zip(map(id, self.signatures), self.signatures, strict=True)).values())

    @staticmethod
    def _hides_p2p(entry: Entry) -> bool:
        return not entry.get("p2p_seq_id") and bool(entry.get("op_id", 0) > entry["collective_seq_id"])

    def _join_batches(self) -> None:
        """NCCL never updates the members of a batch. The `coalesced` entry after them has their state."""
        for index, signature in enumerate(self.signatures):
            name = signature.call.name
            if not name.endswith("coalesced"):
                continue
            closer = self.entries[index]
            first = index
            while first > 0 and self._belongs(first - 1, closer):
                first -= 1
            if first == index:
                if index == 0 and name == "coalesced" and not self.whole:  # Its members wrapped away.
                    self.dropped.add(index)
            elif self.signatures[first].is_p2p:
                self.closers.update(dict.fromkeys(range(first, index), closer))
                self.dropped.add(index)
            else:
                self.signatures[index] = _merged(self.signatures[first:index], first > 0 or self.whole)
                self.dropped.update(range(first, index))

    def _belongs(self, index: int, closer: Entry) -> bool:
        entry = self.entries[index]
        key = "p2p_seq_id" if self.signatures[index].is_p2p else "collective_seq_id"
        return (
            entry[key] == closer[key]
            and entry["process_group"] == closer["process_group"]
            and self.signatures[index].call.name != "coalesced"
            and (key == "p2p_seq_id" or entry["state"] != "completed")
        )

    def _close_orphans(self) -> None:
        """A dump of active entries keeps the members of a finished batch, without their `coalesced`."""
        if any(entry.get("retired") for entry in self.entries):
            return
        loose = {
            index: (entry["process_group"][0], entry["p2p_seq_id"])
            for index, entry in enumerate(self.entries)
            if self.signatures[index].is_p2p and index not in self.closers
        }
        sizes = Counter(loose.values())
        last_batch = {group: seq for (group, seq), size in sizes.items() if size > 1}
        for index, (group, seq) in loose.items():
            enqueued, completed = self.counters.get(self.entries[index].get("pg_id", -1), (0, -1))
            if seq <= last_batch.get(group, -1) or seq <= completed == enqueued:
                self.closers[index] = {"state": "completed"}

    def _scan(self) -> tuple[set[int], dict[int, int]]:
        """The one pass over all entries. Gives the indices worth keeping, and each transfer's number."""
        lanes, closers, dropped = self.lanes, self.closers, self.dropped
        unfinished: list[int] = []
        last: dict[tuple[str, bool], int] = {}
        latest: dict[str, int] = {}
        numbers: dict[int, int] = {}
        channels: Counter[tuple[str, str, int | None]] = Counter()
        for index, entry, signature in zip(count(), self.entries, self.signatures):
            if dropped and index in dropped:
                continue
            name = entry["process_group"][0]
            builder = lanes.get(name) or self._add_lane(entry)
            if signature.is_p2p:
                channel = (name, signature.call.name, signature.peer)
                numbers[index] = channels[channel] = channels[channel] + 1
                last[name, True] = index
                entry = closers.get(index, entry)
            else:
                builder.prints[entry["collective_seq_id"]] = signature.fingerprint
                latest[name] = index
            if entry["state"] != "completed" and not entry.get("retired"):
                unfinished.append(index)
        last.update({(name, False): index for name, index in latest.items()})
        for (name, is_p2p), index in last.items():
            lanes[name].lane.local_id = integer(self.entries[index].get("pg_id", -1))
            lanes[name].lane.has_p2p |= is_p2p or bool(self.entries[index].get("p2p_seq_id"))
        self._count_transfers(channels)
        recent = range(max(0, len(self.entries) - RECENT_OPS), len(self.entries))
        return {*unfinished[:OPEN_OPS], *last.values(), *recent} - dropped, numbers

    def _add_lane(self, entry: Entry) -> LaneBuilder:
        if len(self.lanes) >= limits.GROUPS:
            raise UnusableError(f"it is past the limit of {limits.GROUPS} groups")
        name, description = entry["process_group"]
        self.lanes[name] = LaneBuilder(len(self.lanes), Lane(text(name), text(description)))
        return self.lanes[name]

    def _count_transfers(self, channels: Counter[tuple[str, str, int | None]]) -> None:
        """A send and its receive share no number, so they can be paired only by counting from the start."""
        uncountable = {name for name, _, peer in channels if peer is None}
        for name, builder in self.lanes.items():
            if self.whole and name not in uncountable:
                builder.lane.sent, builder.lane.received = {}, {}
        for (name, direction, peer), total in channels.items():
            lane = self.lanes[name].lane
            counts = lane.sent if direction == "send" else lane.received
            if counts is not None and peer is not None:
                counts[peer] = total

    def _op(self, index: int, number: int) -> Op:
        entry, signature = self.entries[index], self.signatures[index]
        progress = self.closers.get(index, entry)
        builder = self.lanes[entry["process_group"][0]]
        if builder.lane.sent is None:
            number = 0
        return Op(
            lane=builder.index,
            seq=number if signature.is_p2p else integer(entry["collective_seq_id"]),
            call=signature.call,
            state=_state(progress),
            issued_ns=integer(entry.get("time_created_ns") or 0),
            finished_ns=integer(progress.get("time_discovered_completed_ns") or 0) or None,
            site=fields.site_of(entry),
            peer=signature.peer if signature.is_p2p else None,
            batch=integer(entry["p2p_seq_id"]) if index in self.closers else None,
            started=progress["state"] == "started",
        )


def _merged(members: list[Signature], complete: bool) -> Signature:
    """A batch of collectives as one call. One that has partly wrapped away says nothing of its call."""
    calls = [member.call for member in members[: limits.TENSORS]]
    call = Call(
        calls[0].name,
        tuple(shape for each in calls for shape in each.inputs[:1]),
        tuple(shape for each in calls for shape in each.outputs[:1]),
        tuple(sorted({dtype for each in calls for dtype in each.dtypes})),
    )
    return (
        Signature(call, fingerprint(call), False, None, members[0].library)
        if complete
        else (Signature(Call("coalesced"), 0, False, None, members[0].library))
    )
