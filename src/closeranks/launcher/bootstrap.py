"""What a Python worker runs first: it connects to the agent, and then runs the script as `__main__`.

python -m closeranks.launcher.bootstrap script|module NAME ARGUMENTS...
"""

import builtins
import os
import pkgutil
import runpy
import sys
import threading
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from closeranks.control.client import Client, connect
from closeranks.control.environment import wants_stock_backend
from closeranks.control.messages import Dump, Dumped


def _run(program: str, name: str) -> None:
    main = ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.modules["__closeranks_bootstrap__"], sys.modules["__main__"] = sys.modules["__main__"], main
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # What `python -m` itself calls.
    if program == "module":
        run_as_main(name)
        return
    path = Path(name).absolute()
    is_package = pkgutil.get_importer(str(path)) is not None
    if not sys.flags.safe_path:
        sys.path[0] = str(path if is_package else path.resolve().parent)
    if is_package:
        run_as_main("__main__", alter_argv=False)
        return
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), main.__dict__)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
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
        _run(program, sys.argv[0])
    except (Exception, KeyboardInterrupt) as error:
        error = error.with_traceback(_without_our_frames(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
        if os.getpid() == client.pid:
            _dump_torch_recorder(client)
            client.report(error)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
