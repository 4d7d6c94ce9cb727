"""Decodes the bytes of a ring, which its worker may be writing meanwhile."""

from time import time_ns
from zlib import crc32

import msgspec

from closeranks.recorder import layout
from closeranks.recorder.layout import SLOT_HEAD, SLOT_SIZE
from closeranks.recorder.records import Group, Identity, Outcome, Record, Recording, Site

_decode_entry = msgspec.msgpack.Decoder(Identity | Group | Site).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode
_OUTCOMES = {outcome.value: outcome for outcome in (Outcome.FINISHED, Outcome.FAILED)}


class Reader:
    """Reads one image again and again. It decodes each table entry once. For one thread at a time."""

    def __init__(self, image: memoryview) -> None:
        self._image = image
        self._header = layout.header_of(image)
        self._capacity = self._header[layout.CAPACITY]
        self._table_size = self._header[layout.TABLE_SIZE]
        self._table_read = 0
        self._identity = Identity()
        self._groups: list[Group] = []
        self._sites: list[Site] = []

    def read(self, since: int = 0, last: int | None = None) -> Recording:
        header = self._header
        end = max(header[layout.END], 0)
        self._read_table()  # After `end`, so that it holds all that those records refer to.
        start = max(since, 0, end - min(self._capacity, self._capacity if last is None else last))
        records = [record for index in range(start, end) if (record := self._record(index))]
        # The oldest records may have been overwritten while we read. Those are gone, not torn.
        intact_from = max(start, header[layout.END] + 1 - self._capacity)
        torn = max(0, end - intact_from - sum(record.index >= intact_from for record in records))
        term = header[layout.TERM]
        pending = (r.index for r in records if r.outcome is Outcome.PENDING and r.term == term)
        return Recording(
            identity=self._identity,
            term=term,
            step=header[layout.STEP],
            attempt=header[layout.ATTEMPT],
            groups=self._groups.copy(),
            sites=self._sites.copy(),
            records=records,
            end=end,
            settled=next(pending, end),
            torn=torn,
            taken_ns=time_ns(),
        )

    def _read_table(self) -> None:
        used = min(self._header[layout.TABLE_USED], self._table_size)
        while self._table_read + layout.ENTRY_LENGTH.size <= used:
            start = layout.HEADER_SIZE + self._table_read + layout.ENTRY_LENGTH.size
            (length,) = layout.ENTRY_LENGTH.unpack_from(self._image, start - layout.ENTRY_LENGTH.size)
            try:
                entry = _decode_entry(self._image[start : start + length])
            except (ValueError, RecursionError):
                return  # The records that need this entry count as torn.
            if isinstance(entry, Identity):
                self._identity = entry
            elif isinstance(entry, Group):
                self._groups.append(entry)
            else:
                self._sites.append(entry)
            self._table_read += layout.ENTRY_LENGTH.size + length

    def _record(self, index: int) -> Record | None:
        start = layout.HEADER_SIZE + self._table_size + index % self._capacity * SLOT_SIZE
        slot = self._image[start : start + SLOT_SIZE].tobytes()  # Check and decode the same bytes.
        finished_ns, device_ns, result_seal, call_seal = SLOT_HEAD.unpack_from(slot)
        call = slot[SLOT_HEAD.size : SLOT_HEAD.size + (call_seal & 0xFF)]
        if crc32(call) != call_seal >> 8:
            return None
        try:
            record = _decode_record(call)
        except (ValueError, RecursionError):
            return None
        if record.index != index or not 0 <= record.group < len(self._groups):
            return None
        if not 0 <= record.site < len(self._sites):
            record.site = -1
        if outcome := _OUTCOMES.get(result_seal ^ finished_ns ^ device_ns ^ index << 2):
            record.outcome = outcome
            record.finished_ns = finished_ns
            record.device_ns = None if device_ns < 0 else device_ns
        return record
