"""How long a job's workers are given to end, once the job has."""

import signal

from closeranks.launcher.rescue import Rescue
from closeranks.launcher.tasks import until
from closeranks.launcher.workers import Workers
from closeranks.recorder import Ending

GRACE_SECONDS = 5.0
_LONG_GRACE_SECONDS = 30.0
"""As torchrun's, for a worker that handles SIGTERM or may be saving its results."""
_PAUSED_GRACE_SECONDS = 600.0


async def stop_workers(workers: Workers, signals: list[int], rescue: Rescue) -> None:
    """`signals` are the launcher's so far. The workers get the first, and a new one ends the wait."""
    signals_before = len(signals)
    stopping = workers.seated()
    for process in stopping:
        process.ending = Ending(cause="stopped", detail="the launcher ended it")
        workers.signal(process, signals[0] if signals else signal.SIGTERM)

    def is_over() -> bool:
        is_hopeless = signals == [signal.SIGTERM] and rescue.is_left_to_agent(stopping)
        return not workers.alive or len(signals) > signals_before or is_hopeless

    await until(is_over, _LONG_GRACE_SECONDS if signals == [signal.SIGTERM] else GRACE_SECONDS)
    if signals == [signal.SIGTERM]:
        await until(
            lambda: is_over() or not any(process.paused for process in workers.alive.values()),
            _PAUSED_GRACE_SECONDS,
        )
    if rescue.is_pending:  # Their snapshots are about to be read.
        for process in stopping:
            if process.number in workers.alive:
                workers.kill(process)
