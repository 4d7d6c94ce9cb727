"""From `cr.init` to a seat. A spare waits here, and may rehearse meanwhile."""

import os
from datetime import timedelta
from functools import cache

from closeranks._compat import second_run
from closeranks._compat.nccl import prepare_environment
from closeranks.control.client import Client
from closeranks.control.messages import Site
from closeranks.control.seat_memory import SET_UP
from closeranks.files.diversion import undiverted
from closeranks.membership import messages
from closeranks.membership.messages import Enlist, Ready, Standby
from closeranks.program import folder, readings
from closeranks.program.folder import ProgramFolder
from closeranks.program.record import SetUpRecord
from closeranks.program.runner import current_runner
from closeranks.training import health
from closeranks.training.rehearsal import Rehearsal, Rehearsals
from closeranks.training.seat import Seat
from closeranks.training.spare import warm_up

_POLL_SECONDS = 0.1


class Enlistment:
    """One for each process, since a spare may come to `cr.init` once in each run of its script."""

    def __init__(self, client: Client, device_type: str) -> None:
        self._client = client
        self._device_type = device_type
        self._runner = current_runner()
        self._restore_settings = second_run.saved_settings()
        self._record: SetUpRecord | None = None
        self._rehearsals: Rehearsals | None = None
        self._first: messages.Seat | Standby | None = None

    def _enlist(self) -> messages.Seat | Standby:
        client = self._client
        program = ProgramFolder.of_worker()
        with undiverted():
            program.enlisted.touch()
        client.send(Enlist(health.count_devices(self._device_type)))
        first = client.wait_for(lambda: client.latest(messages.Seat) or client.latest(Standby))
        second_run.let_settings_repeat()
        if isinstance(first, Standby):
            health.check_health(client, self._device_type, first.device)
            warm_up(self._device_type, first.device)
            self._restore_settings = second_run.saved_settings()
            client.send(Ready())
            has_device = first.device is not None or self._device_type == "cpu"
            if folder.rehearses() and has_device and self._runner.can_run_again:
                device = health.device_at(self._device_type, first.device)
                self._rehearsals = Rehearsals(client, program, device, self._between_runs)
        return first

    def wait(self) -> tuple[messages.Seat, SetUpRecord] | Rehearsal:
        """Returns a seat with its record, or something to rehearse. It may instead run the script again."""
        client = self._client
        runner = self._runner
        prelude = runner.end_prelude()
        self._first = self._first or self._enlist()
        if self._rehearsals is not None:
            self._rehearsals.back_at_init()
            while client.latest(messages.Seat) is None:
                if (rehearsal := self._rehearsals.begin_next()) is not None:
                    return rehearsal
                client.wait_briefly(lambda: client.latest(messages.Seat), _POLL_SECONDS)
        given = client.wait_for(lambda: client.latest(messages.Seat))
        if not given.replacement:
            model = runner.record or SetUpRecord()
            record = SetUpRecord(
                folder.generation(), runner.entropy, prelude, {}, [], model.ended_at, model.previous
            )
        else:
            record = self._seats_record()
            if (
                runner.can_run_again
                and runner.record is None
                and readings.differences(prelude, record.prelude)
            ):
                runner.run_again(self._between_runs)
        runner.take_seat()
        if self._rehearsals is not None:
            self._rehearsals.take_seat(given.rank)
        is_tried = isinstance(self._first, Standby) and self._first.device == given.device
        if given.replacement or given.device is not None:
            health.check_health(client, self._device_type, given.device, compute=not is_tried)
        return given, record

    def _seats_record(self) -> SetUpRecord:
        self._record = self._record or self._runner.record
        if self._record is None:
            self._record = SetUpRecord.read(descriptor := self._client.borrow(SET_UP), folder.generation())
            os.close(descriptor)
        return self._record

    def _between_runs(self) -> SetUpRecord | None:
        if self._rehearsals is not None:
            self._rehearsals.clean_up(self._runner.failure)
        self._restore_settings()
        site = self._client.latest(Site)
        if self._client.latest(messages.Seat) is None or site is None:
            return None
        os.environ.update(site.environment)
        return self._seats_record()


_enlistment = cache(Enlistment)


def wait_for_seat(client: Client, device_type: str, timeout: timedelta) -> Seat | Rehearsal:
    """For a spare that may be never."""
    prepare_environment(recoverable=True)
    found = _enlistment(client, device_type).wait()
    return found if isinstance(found, Rehearsal) else Seat(client, *found, device_type, timeout)
