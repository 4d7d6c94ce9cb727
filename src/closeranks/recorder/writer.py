"""The worker's side of a ring."""

import os
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial
from inspect import unwrap
from sys import _getframe
from types import CodeType
from typing import Any, Protocol
from zlib import crc32

import msgspec

from closeranks._util import shared_memory
from closeranks.recorder import layout
from closeranks.recorder.layout import CALL_ROOM, CALL_SEAL, DEVICE_NS, END, FINISHED_NS, RESULT_SEAL
from closeranks.recorder.records import Group, Identity, Outcome, Site, spans_of
from closeranks.recorder.ring import Ring
from closeranks.recorder.sites import main_threads_frame, search

_TENSORS_KEPT = 3
_SLOT_WORDS = layout.SLOT_SIZE // 8
_CALL_OFFSET = layout.SLOT_HEAD.size
_FINISHED, _FAILED = Outcome.FINISHED.value, Outcome.FAILED.value
time_ns = partial(unwrap(time.time_ns))  # A set-up puts a slower one in every module that has the name.
_encode = msgspec.msgpack.Encoder(enc_hook=int).encode  # The hook takes NumPy's and torch's integers.


class TensorLike(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...


class _TypeNames(dict[Any, str]):
    def __missing__(self, dtype: Any) -> str:
        self[dtype] = str(dtype).removeprefix("torch.")
        return self[dtype]


_type_names = _TypeNames()


def _described(tensors: Sequence[TensorLike]) -> list[tuple[Sequence[int], str]]:
    return [(tensor.shape, _type_names[tensor.dtype]) for tensor in tensors[:_TENSORS_KEPT]]


def _text(value: str) -> str:
    """A file or host name may hold bytes that are not UTF-8."""
    return value.encode(errors="replace").decode()


class Recorder:
    """Writes one process's operations. Every method may be called from any thread, and none does I/O.

    `fd` is a `Ring`'s descriptor, which stays the caller's to close. Without it the ring is private, and
    `self.ring` reads it.
    """

    def __init__(self, fd: int | None = None) -> None:
        self.ring = Ring() if fd is None else Ring.attach(fd)
        self._memory = shared_memory.map_file(self.ring.fd)
        self._header = layout.header_of(memoryview(self._memory))
        self._capacity = self._header[layout.CAPACITY]
        self._slots = memoryview(self._memory)[layout.HEADER_SIZE + self._header[layout.TABLE_SIZE] :]
        self._words = self._slots.cast("q")
        self._end = self._header[END]
        self._lock = threading.RLock()  # A signal handler or a finaliser may issue an operation.
        self._term, self._step, self._attempt = 0, -1, 0
        self._groups: dict[Group, int] = {}
        self._group_names: list[str] = []
        self._counts: dict[str | tuple[str, str, int | None], int] = {}
        self._sites: dict[Site, int] = {}
        # Hashing a code object is slow, so the key is its id, and the value keeps it alive.
        self._places: dict[tuple[int, int, int], tuple[int, CodeType]] = {}
        self._depths: dict[str, int] = {}
        self._identity: Identity | None = None
        self.identify(rank=None, world_size=0)

    def identify(
        self, *, rank: int | None, world_size: int, host: str | None = None, pid: int | None = None
    ) -> None:
        """Say who writes. The latest call holds for the whole ring."""
        identity = Identity(rank, world_size, _text(host or socket.gethostname()), pid or os.getpid())
        with self._lock:
            if identity != self._identity and self._append(identity):
                self._identity = identity

    def enter_term(self, term: int) -> None:
        """Restart every sequence number, if `term` is a new one. Declared groups stay valid."""
        with self._lock:
            if term != self._term:
                self._counts.clear()
            self._header[layout.TERM] = self._term = term

    def enter_step(self, step: int, attempt: int = 0) -> None:
        with self._lock:
            self._header[layout.STEP] = self._step = step
            self._header[layout.ATTEMPT] = self._attempt = attempt

    def declare_group(
        self,
        name: str,
        description: str,
        members: Iterable[int],
        *,
        comm_lib: str = "",
        comm_lib_version: str = "",
    ) -> int:
        """Return the handle that `begin` takes. Declaring the same again costs no room.

        Once the table is full (thousands of groups) the handle is -1, and its operations go unrecorded:
        the recorder never stops a job.
        """
        group = Group(name, description, spans_of(members), comm_lib, comm_lib_version)
        with self._lock:
            if group not in self._groups and self._append(group):
                self._groups[group] = len(self._group_names)
                self._group_names.append(name)
            return self._groups.get(group, -1)

    def begin(
        self,
        group: int,
        op: str,
        inputs: Sequence[TensorLike] = (),
        outputs: Sequence[TensorLike] = (),
        *,
        root: int | None = None,
        peer: int | None = None,
        reduction: str | None = None,
        asynchronous: bool = False,
    ) -> int:
        """Record that an operation is being issued, and return its token.

        Call it before the operation can block. "send" and "recv" are point-to-point and take `peer`, which
        is None for a receive from any rank. Of the tensors, only the first few shapes and types are kept.
        """
        if group < 0:
            return -1
        # This runs for every operation, so it is written for speed: few calls, no comprehension, no `with`.
        # Walking the stack is the dearest part. So look first at the depth where this kind of call had its
        # line last time, and believe it if that very line has been found at that depth before.
        try:
            depth = self._depths[op]
            frame = _getframe(depth)
            site = self._places[id(frame.f_code), frame.f_lasti, depth][0]
        except (KeyError, ValueError):
            site = self._find_site(op)
        input_count, output_count = len(inputs), len(outputs)
        ins: Any
        outs: Any
        if input_count == 1:
            tensor = inputs[0]
            ins = ((tensor.shape, _type_names[tensor.dtype]),)
        else:
            ins = _described(inputs)
        if outputs is inputs:
            outs = ins
        elif output_count == 1:
            tensor = outputs[0]
            outs = ((tensor.shape, _type_names[tensor.dtype]),)
        else:
            outs = _described(outputs)
        name = self._group_names[group]
        stream = (name, op, peer) if op == "send" or op == "recv" else name
        self._lock.acquire()
        try:
            seq = self._counts[stream] = self._counts.get(stream, 0) + 1
            index = self._end
            self._end = index + 1
            fields = (
                index, self._term, self._step, self._attempt, group, seq, op, ins, outs,
                input_count, output_count, root, peer, reduction, site, time_ns(), asynchronous,
            )  # fmt: skip
            call = _encode(fields)
            length = len(call)
            if length > CALL_ROOM:
                call = _shortened(fields)
                length = len(call)
            word = index % self._capacity * _SLOT_WORDS
            start = word * 8 + _CALL_OFFSET
            self._slots[start : start + length] = call
            self._words[word + CALL_SEAL] = crc32(call) << 8 | length
            self._header[END] = self._end
        finally:
            self._lock.release()
        return index

    def finish(
        self, token: int, *, at_ns: int | None = None, device_ns: int | None = None, _outcome: int = _FINISHED
    ) -> None:
        """Record success, at `at_ns` on the clock of `time.time_ns` (by default, now)."""
        # No lock: should the slot be reused meanwhile, the seal does not fit its new call.
        if token >= 0 and self._end - token <= self._capacity:
            words, word = self._words, token % self._capacity * _SLOT_WORDS
            words[word + FINISHED_NS] = at_ns = at_ns or time_ns()
            words[word + DEVICE_NS] = device_ns = -1 if device_ns is None else device_ns
            words[word + RESULT_SEAL] = (token << 2 | _outcome) ^ device_ns ^ at_ns

    def fail(self, token: int, *, at_ns: int | None = None) -> None:
        """Record that the operation raised or was abandoned."""
        self.finish(token, at_ns=at_ns, _outcome=_FAILED)

    def _find_site(self, op: str) -> int:
        """For `begin`, from whose frame depths are counted."""
        frame, depth = search(_getframe(2))
        if frame is None:
            self._depths.pop(op, None)
            frame = main_threads_frame()
            if frame is None:
                return -1
        else:
            self._depths[op] = depth = depth + 1
        code = frame.f_code
        place = (id(code), frame.f_lasti, depth)
        known = self._places.get(place)
        if known is None:
            if len(self._places) > 65536:  # Code that is compiled again and again must not pile up.
                self._places.clear()
            site = Site(_text(code.co_filename), frame.f_lineno or 0, code.co_name)
            known = self._places[place] = (self._number(site), code)
        return known[0]

    def _number(self, site: Site) -> int:
        with self._lock:
            # Half of the table is kept for groups, which matter more.
            if site not in self._sites and self._append(site, limit=self._header[layout.TABLE_SIZE] // 2):
                self._sites[site] = len(self._sites)
            return self._sites.get(site, -1)

    def _append(self, entry: Identity | Group | Site, limit: int | None = None) -> bool:
        data = _encode(entry)
        data = layout.ENTRY_LENGTH.pack(len(data)) + data
        used = self._header[layout.TABLE_USED]
        if used + len(data) > (limit or self._header[layout.TABLE_SIZE]):
            return False
        start = layout.HEADER_SIZE + used
        self._memory[start : start + len(data)] = data
        self._header[layout.TABLE_USED] = used + len(data)
        return True


def _shortened(fields: tuple[Any, ...]) -> bytes:
    """Encode a call that overflows its slot, with fewer tensors and at last with shorter names."""
    head, (op, inputs, outputs), middle = fields[:6], fields[6:9], fields[9:13]
    reduction, tail = fields[13], fields[14:]
    for kept in (2, 1):
        call = _encode((*head, op, inputs[:kept], outputs[:kept], *middle, reduction, *tail))
        if len(call) <= CALL_ROOM:
            return call
    op, reduction = (name and name.encode()[:48].decode(errors="ignore") for name in (op, reduction))
    return _encode((*head, op, (), (), *middle, reduction, *tail))
