"""What a Python worker runs first: it connects to the agent, and then runs the script as `__main__`.

python -m closeranks.launcher.bootstrap script|module NAME ARGUMENTS...
"""

import ast
import os
import runpy
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import TracebackType

from closeranks._util.imports import is_library
from closeranks.control.client import Client, connect
from closeranks.control.environment import wants_stock_backend
from closeranks.control.messages import Dump, Dumped, Exiting
from closeranks.control.seat_memory import SET_UP
from closeranks.files import handles
from closeranks.program import folder, importer, runner, temporary
from closeranks.program.folder import ProgramFolder
from closeranks.program.importer import Importer
from closeranks.program.record import SetUpRecord
from closeranks.program.runner import Role, Runner

_POLL_SECONDS = 0.02


def _run(client: Client, program: str, name: str) -> None:
    role = Role(os.environ[folder.ROLE])
    kept = ProgramFolder.of_worker()
    if role is Role.SPARE:
        if program == "script":
            _import_leading_libraries(Path(name), kept)
        while not kept.enlisted.exists():  # Else it would train alone beside a script that has no `cr.init`.
            time.sleep(_POLL_SECONDS)
    pinned = None
    if role is not Role.FIRST or (not wants_stock_backend() and _may_use_closeranks(program, name, kept)):
        pinned = Importer(kept.pins, trusts_scan=role is not Role.FIRST)
        pinned.install()
    record = None
    trial = folder.trial()
    if role is Role.REPLACEMENT or trial is not None:
        descriptor = client.borrow(SET_UP)
        record = SetUpRecord.read(descriptor, trial.old_generation if trial else folder.generation())
        record = record.for_new_code() if trial else record
        os.close(descriptor)
    will_rehearse = role is Role.SPARE and folder.rehearses()
    runner.install(Runner(role, pinned, will_rehearse=will_rehearse)).run(program, name, record)


def _may_use_closeranks(program: str, name: str, kept: ProgramFolder) -> bool:
    """Any other script runs as under torchrun, with nothing of Python's replaced."""
    if program == "module" or not Path(name).is_file():
        return True
    return any(b"closeranks" in source for source in kept.pins.export().values())


def _import_leading_libraries(script: Path, kept: ProgramFolder) -> None:
    """The script's first statements, as long as they only import what is installed."""
    with suppress(Exception):  # The script will raise it again, with its own traceback.
        for statement in ast.parse(
            kept.pins.source(str(script.absolute()), trusts_scan=True, pin=False)
        ).body:
            match statement:
                case ast.Expr(value=ast.Constant()):
                    continue
                case ast.Import(names=names):
                    modules = [alias.name for alias in names]
                case ast.ImportFrom(module=str(module), level=0):
                    modules = [module]
                case _:
                    return
            for module in modules:
                package = module.partition(".")[0]
                spec = PathFinder.find_spec(package, [str(kept.pins.root), *sys.path[1:]])
                if package != "closeranks" and spec is not None and not is_library(spec.origin or "/"):
                    return
                import_module(module)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    ours = (__file__, runner.__file__, importer.__file__, runpy.__file__)
    while trace is not None and trace.tb_frame.f_globals.get("__file__") in ours:
        trace = trace.tb_next
    return trace


def _dump_torch_recorder(client: Client) -> None:
    uses_stock_groups = "closeranks.backend.creation" not in sys.modules or wants_stock_backend()
    if uses_stock_groups and "torch.distributed.distributed_c10d" in sys.modules and "RANK" in os.environ:
        from closeranks._compat.torch_recorder import dump

        with suppress(OSError, RuntimeError):  # The failure that is being reported matters more.
            dump(Path(client.dump_folder, f"rank_{os.environ['RANK']}"))
    client.send(Dumped())


def main(arguments: list[str]) -> None:
    program, *sys.argv = arguments
    client = connect()
    assert client is not None
    client.on(
        Dump, lambda _: threading.Thread(target=_dump_torch_recorder, args=[client], daemon=True).start()
    )
    try:
        _run(client, program, sys.argv[0])
    except SystemExit as ending:
        if ending.code and os.getpid() == client.pid:
            temporary.note_failure()
            client.send(Exiting())
        raise
    except (Exception, KeyboardInterrupt) as error:
        temporary.note_failure()
        handles.flush_all()  # At the exit it would be after a newcomer has cut the logs back.
        client.let_cause_come_first(error)
        error = error.with_traceback(_without_our_frames(error.__traceback__))
        sys.last_value = error  # As Python does with one that nothing has caught.
        sys.excepthook(type(error), error, error.__traceback__)
        if os.getpid() == client.pid:
            _dump_torch_recorder(client)
            client.report(error, is_second_run=runner.current_runner().has_run_before)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
