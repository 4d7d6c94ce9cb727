"""Brings a cursor back to a place: by the quickest way after which the last batch comes out as it did."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import is_
from typing import Any

from closeranks._compat.loaders import hugging_face_places, is_stock_loader, is_torchdata_loader
from closeranks.state import codec
from closeranks.state.data import format1
from closeranks.state.data.cursor import END, Cursor
from closeranks.state.data.indexed import IndexedReader
from closeranks.state.data.origins import Origin
from closeranks.state.data.position import Anchor, Position, ReplayError
from closeranks.state.data.reader import Loaded, Reader
from closeranks.state.data.stateful import StatefulReader

_WORTH_A_NOTICE = 1000
_Preparation = Callable[[], None]


def seek(cursor: Cursor, wanted: Position, restore: Callable[[], None]) -> list[Any]:
    """Returns the last `cursor.held` batches. `restore` puts back all other state of the boundary."""
    return _Search(cursor, wanted, restore).run()


def _nothing() -> None:
    pass


def _both(first: _Preparation, second: _Preparation) -> None:
    first()
    second()


class _Search:
    def __init__(self, cursor: Cursor, wanted: Position, restore: Callable[[], None]) -> None:
        self._cursor = cursor
        self._wanted = wanted
        self._restore_others = restore
        self._first_held = max(wanted.drawn - cursor.held, 0)
        self._spoilt: list[str] = []
        """The variables of a stream that came out otherwise, although its last batch was right."""

    def run(self) -> list[Any]:
        cursor = self._cursor
        cursor.unproved = None
        batches = self._step_back()
        if batches is None:
            cursor.close()
            self._restore()
            batches = self._search()
        self._restore_data()
        self._restore_others()  # It has the last word.
        cursor.history.continue_from(self._wanted)
        cursor.has_ended = self._wanted.has_ended
        cursor.is_drawing = False
        cursor.is_reopened = self._wanted.drawn > 0
        return batches

    def _restore(self) -> None:
        self._restore_others()
        self._restore_data()

    def _restore_data(self) -> None:
        self._cursor.history.restore_boundary(self._wanted)
        self._cursor.parts.restore_epochs(self._wanted.epochs)

    def _step_back(self) -> list[Any] | None:
        """Leave the reader where it is, and serve the batches in between from those that were kept."""
        cursor = self._cursor
        wanted = self._wanted
        reader = cursor.reader
        if reader is None or cursor.is_drawing or cursor.has_ended or wanted.start != cursor.start:
            return None
        if not 0 < wanted.drawn <= reader.drawn or reader.drawn - self._first_held > len(cursor.kept):
            return None
        if cursor.kept[wanted.drawn - reader.drawn - 1].checksum_value() != wanted.checksum:
            return None
        before = None if reader.worker_count else cursor.history.attributes.digest()
        self._restore()
        # A stream in this process must not go on if what it had done to its attributes has been undone.
        if before is not None and before != cursor.history.attributes.digest():
            return None
        cursor.drawn = self._first_held
        batches = []
        while cursor.drawn < wanted.drawn:
            self._apply_inputs()
            batches.append(cursor.advance(finishes=True))
        return batches

    def _search(self) -> list[Any]:
        wanted = self._wanted
        if not wanted.drawn:
            self._cursor.wait_before_pass(wanted.start)
            return []
        if (batches := self._search_from_origin()) is not None:
            return batches
        # After a pass's first batch, format 1 has no earlier state from which to draw that again.
        if wanted.is_checksum_format1 and wanted.drawn == 1 and wanted.state is not None:
            self._cursor.begin_again(wanted, Anchor(1, state=wanted.state), _nothing)
            self._cursor.unproved = wanted
            return []
        if self._spoilt:
            raise ReplayError(
                f"data= cannot be replayed: the loop has changed what the stream reads in pass "
                f"{wanted.start.number}, and the stream had kept some of it from before: "
                f"{self._spoilt[0].partition(' ')[2]}. Change it between two passes, or give the stream a "
                "state_dict that holds what it keeps."
            )
        raise ReplayError(
            f"data= cannot be replayed: batch {wanted.drawn - 1} of pass {wanted.start.number}"
            f"{', or the order of its sampler,' * (wanted.order is not None)} came out "
            "differently this time. It may depend only on the epoch (set_epoch), on seeded random generators "
            "and on attributes that the script sets, or else it needs state_dict and load_state_dict."
        )

    def _search_from_origin(self) -> list[Any] | None:
        cursor = self._cursor
        if cursor.origin is not None and cursor.is_stream_here:
            return self._search_in_stream(cursor.origin)
        if cursor.origin is not None and cursor.depends_on_start:
            with cursor.origin.rewinding(cursor.data) as rewind:
                if rewind is None:
                    return self._try(self._ways())
                ways = (
                    (anchor, partial(_both, rewind, prepare))
                    for anchor, prepare in self._ways()
                    if prepare != self._restore
                )
                if cursor.data.num_workers and (
                    is_stock_loader(cursor.data) or is_torchdata_loader(cursor.data)
                ):
                    return self._try(ways)
                way = next(ways)
                if (batches := self._try([way, *ways] if cursor.data.num_workers else [way])) is not None:
                    return batches
                if self._differs_by_the_change(*way):
                    return []
            self._restore()  # Code in this process may need what the script has changed, for the last batch.
        return self._try(self._ways())

    def _search_in_stream(self, origin: Origin) -> list[Any] | None:
        """It is read from the data as it is now, and failing that as it was when the pass began."""
        data = self._cursor.data

        def from_present() -> list[Any] | None:
            return self._try(self._ways())

        def from_origin() -> list[Any] | None:
            with origin.rewinding(data) as rewind:
                _, prepare = next(way for way in self._ways() if way[0] is None)
                return None if rewind is None else self._try([(None, partial(_both, rewind, prepare))])

        for read in (from_present, from_origin):
            if (batches := self._and_ahead(read())) is None:
                self._restore()
                continue
            if not (once := self._other_variables()):
                return batches
            if not origin.has_changed(data):  # Then it is the process that differs, or an edited script.
                return batches
            self._restore()
            batches = self._and_ahead(read())
            twice = self._other_variables()
            # One that never comes out alike, as a clock, proves nothing.
            self._spoilt = [name for name in once if once[name] == twice.get(name)]
            if not self._spoilt:
                return batches
        return None

    def _and_ahead(self, batches: list[Any] | None) -> list[Any] | None:
        """A stream that had stepped back was further on than its steps, and its variables are from there."""
        if batches is None or not self._wanted.ahead:
            return batches
        self._restore()
        return batches if self._cursor.read_ahead(self._wanted.ahead) else None

    def _other_variables(self) -> dict[str, int]:
        """Those of the stream that are not as they were. If there are any, the boundary has been restored."""
        wanted = self._wanted.variables

        def differing() -> dict[str, int]:
            now = self._cursor.reader.variables() if wanted and self._cursor.reader else {}
            return {name: each for name, each in now.items() if wanted.get(name, each) != each}

        if not differing():
            return {}
        self._restore()  # A variable may refer to what the last step has changed.
        return differing()

    def _try(self, ways: Iterable[tuple[Anchor | None, _Preparation]]) -> list[Any] | None:
        for anchor, prepare in ways:
            places = hugging_face_places(self._cursor.holder)
            batches = self._attempt(anchor, prepare)
            if batches is not None and (anchor is None or self._can_go_on(places)):
                self._steer(anchor, prepare)
                return batches
        return None

    def _differs_by_the_change(self, anchor: Anchor | None, prepare: _Preparation) -> bool:
        """The last batch has come out differently, from a data set that the script has changed in this pass.

        If the order is fixed and nothing reads ahead, no later batch depends on that one. The proof is then
        the first batch, and that the last comes out alike twice.
        """
        cursor = self._cursor
        wanted = self._wanted
        reader = cursor.reader
        if not isinstance(reader, IndexedReader) or reader.worker_count or reader.order is not None:
            return False
        if (
            cursor.draws_ahead
            or cursor.drawn != wanted.drawn
            or reader.first_checksum != wanted.first_checksum
        ):
            return False
        once = self._last_checksum()
        self._attempt(anchor, prepare)
        if cursor.drawn != wanted.drawn or self._last_checksum() != once:
            return False
        cursor.last = Loaded(None, wanted.checksum, 0)
        return True

    def _can_go_on(self, places: list[Any]) -> bool:
        """Whether a stream that has loaded a state agrees with the attributes that the boundary gives it.

        One that packs documents may give the same batch, and yet have read ahead, or not yet have opened its
        source. `places` are from before the state was loaded.
        """
        reader = self._cursor.reader
        if not isinstance(reader, StatefulReader) or reader.worker_count:
            return True
        if any(map(is_, places, hugging_face_places(self._cursor.holder))):
            return False
        if self._wanted.state is not None:  # The script may have changed it, which is for `_steer`.
            return True
        self._cursor.history.restore_boundary(self._wanted)
        state = reader.state()
        self._restore()
        return reader.state() == state

    def _load(self, state: bytes) -> None:
        self._cursor.holder.load_state_dict(codec.from_bytes(state, self._cursor.device))

    def _ways(self) -> Iterator[tuple[Anchor | None, _Preparation]]:
        """Where to start from, and what to load into the parts first. The quickest come first."""
        wanted = self._wanted
        anchor = wanted.anchor
        preparations: list[_Preparation] = [lambda: self._cursor.load_states(wanted.start.states)]
        if anchor is not None and (state := anchor.state) is not None:
            preparations.append(lambda: self._load(state))
        if wanted.start.states:
            preparations += [_nothing, self._restore]
        if anchor is not None and not self._cursor.must_reread:
            yield from ((anchor, prepare) for prepare in preparations[: None if anchor.state is None else 1])
            if wanted.drawn > _WORTH_A_NOTICE:
                self._cursor.say(
                    f"data= did not come out the same from its saved state, so {wanted.drawn:,} batches of "
                    f"pass {wanted.start.number} are being read again."
                )
        yield from ((None, prepare) for prepare in preparations)

    def _attempt(self, anchor: Anchor | None, prepare: _Preparation) -> list[Any] | None:
        cursor = self._cursor
        wanted = self._wanted
        cursor.begin_again(wanted, anchor, prepare)
        reader = cursor.reader
        changes = deque(wanted.changes)
        is_just_loaded = anchor is not None and not isinstance(reader, IndexedReader)
        batches = []
        while cursor.drawn < wanted.drawn:
            while changes and changes[0][0] <= cursor.drawn:
                cursor.history.apply(changes.popleft()[1])
            if type(reader) is Reader and not reader.worker_count and cursor.drawn:
                next_change = changes[0][0] if changes else wanted.drawn
                reader.skip(max(min(next_change, self._first_held) - cursor.drawn - 1, 0))
                cursor.drawn = reader.drawn
            is_held = cursor.drawn >= self._first_held
            if is_held and cursor.drawn:  # The first batch follows on from the opening of the pass.
                self._apply_inputs()
            if (batch := cursor.advance(finishes=is_held)) is END:
                return None
            if is_just_loaded and self._last_checksum() == wanted.first_checksum:
                return None  # The pass may have begun again, in data that repeats itself.
            is_just_loaded = False
            if is_held:
                batches.append(batch)
        order = reader and reader.order
        if order and wanted.order and order.lead == wanted.order.lead and order != wanted.order:
            return None
        found = format1.fingerprint(batches[-1]) if wanted.is_checksum_format1 else self._last_checksum()
        return batches if found == wanted.checksum else None

    def _last_checksum(self) -> int:
        assert self._cursor.last is not None
        return self._cursor.last.checksum_value()

    def _apply_inputs(self) -> None:
        back = self._wanted.drawn - self._cursor.drawn
        if back <= len(self._wanted.inputs):
            self._cursor.history.apply_inputs(self._wanted.inputs[-back])

    def _steer(self, anchor: Anchor | None, prepare: _Preparation) -> None:
        """Give a loader that stands at the place what the script had changed in its state since."""
        cursor = self._cursor
        reader = cursor.reader
        state = self._wanted.state
        if state is None or not isinstance(reader, StatefulReader):
            return
        self._restore()
        if reader.state() == state:
            return
        last = cursor.last
        steered = reader.here(state)
        if anchor is not None or self._state_holds_place(reader):
            cursor.begin_again(self._wanted, steered, _nothing)
            cursor.last = last
        else:
            self._attempt(anchor, prepare)
            self._load(state)

    def _state_holds_place(self, reader: StatefulReader) -> bool:
        """Whether going on and resuming from the present state lead to the same. It moves the loader."""

        def probe(reader: Any) -> tuple[int, bytes] | None:
            loaded = reader.load()
            return None if loaded is None else (loaded.checksum_value(), reader.state())

        here = reader.here(reader.state())
        going_on = probe(reader)
        self._cursor.begin_again(self._wanted, here, _nothing)
        return probe(self._cursor.reader) == going_on and (going_on is None or going_on[1] != here.state)
