import dataclasses
import os

import numpy as np
import pytest
import torch

from closeranks._compat import kernels
from closeranks.program.classes import Classes
from closeranks.program.pins import Pins, scan
from closeranks.program.readings import Readings, differences
from closeranks.training import constants


def test_the_scan_finds_packages_and_stays_out_of_data_and_environments(tmp_path):
    for name in ["train.py", "lib/__init__.py", "lib/deep/ops.py", "data/x/y.py", ".venv/z.py", "é.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name, "utf-8")
    found = set(map(os.fsdecode, scan(tmp_path, tmp_path / "train.py")))
    assert found == {"train.py", "lib/__init__.py", "lib/deep/ops.py", "é.py"}


def test_a_module_that_the_first_set_up_generates_is_pinned_as_it_was_imported(tmp_path):
    pins, module = Pins(tmp_path / "pins", tmp_path), tmp_path / "generated.py"
    pins.add({b"generated.py": b"from an earlier job"}, as_used=False)
    module.write_bytes(b"fresh")
    assert pins.source(str(module), trusts_scan=False) == b"fresh"
    module.write_bytes(b"edited")
    assert pins.source(str(module), trusts_scan=False) == b"fresh"


def test_a_class_keeps_its_identity_and_takes_the_second_runs_contents():
    def script(rank):
        class Base:
            def value(self):
                return rank

        @dataclasses.dataclass(frozen=True)
        class Child(Base):
            seed: int = rank
            names: list = dataclasses.field(default_factory=list)

            @torch.no_grad()
            def value(self):
                return super().value(), self.seed

        return Child

    classes = Classes(lambda file: file == __file__)
    classes.install()
    try:
        first = script(0)
        first.left_over = True
        classes.begin_run()
        second = script(1)
    finally:
        classes.uninstall()
    assert second is first
    assert second().value() == (1, 1)
    assert not hasattr(second, "left_over")


@pytest.mark.parametrize("name", ["__class__", "__name__", "__bases__", "__mro__"])
def test_a_proxy_class_is_made_anew(name):
    def script(answer):
        class Proxy:
            locals()[name] = property(lambda self: answer)

        return Proxy

    classes = Classes(lambda file: file == __file__)
    classes.install()
    try:
        script(int)
        classes.begin_run()
        second = script(str)
    finally:
        classes.uninstall()
    assert getattr(second(), name) is str


@pytest.mark.parametrize(
    "module, text, matters",
    [
        ("__main__", "start = time.time()\nprint(time.time() - start)", False),
        ("__main__", "start = time.time()\ndef took(end): return end - start", False),
        ("helper", "def main():\n    start = time.time()\n    return time.time() - start\nmain()", False),
        ("__main__", "now = time.time()\nseed = int(now)", True),
        ("__main__", "now = time.time()\ndef folder(): return f'runs/{now}'", True),
        ("__main__", "def main():\n    now = time.time()\n    return lambda: now\nmain()", True),
        ("helper", "STARTED = time.time()", True),
    ],
)
def test_a_reading_of_the_clock_matters_unless_it_only_times_something(module, text, matters, tmp_path):
    (script := tmp_path / "script.py").write_text(f"import time\n{text}")

    def prelude():
        readings = Readings(None, str)
        try:
            exec(compile(script.read_text(), script, "exec"), {"__name__": module})
        finally:
            log = readings.close()
        return log

    assert bool(differences(prelude(), prelude())) == matters


@pytest.mark.parametrize("has_gaps", [False, True])
def test_constants_are_made_the_same_or_named(has_gaps):
    def set_up():
        return {"mask": torch.rand(9)[::2], "table": np.random.rand(4), "teacher": torch.rand(5 << 20)}

    first, newcomer = set_up(), set_up()
    differing = constants.adopt(newcomer, constants.record(first, torch.device("cpu"), has_gaps=has_gaps))
    assert differing == ([] if has_gaps else ["teacher"])
    for name in first.keys() - differing:
        assert (first[name] == newcomer[name]).all()


def test_a_newcomer_compiles_for_changing_shapes_where_the_lost_rank_did():
    def is_dynamic_at_once():
        seen = []
        compiled = torch.compile(model, backend=lambda graph, inputs: seen.append(inputs) or graph)
        compiled(torch.ones(7))
        return any(isinstance(value, torch.SymInt) for value in seen[0])

    def model(x):
        return x.sum()

    torch._dynamo.reset()
    for size in (3, 5):
        torch.compile(model, backend="eager")(torch.ones(size))
    history = kernels.shape_history()
    kernels.go_back_to(b"")
    assert not is_dynamic_at_once()
    kernels.go_back_to(history)
    assert is_dynamic_at_once()
    torch._dynamo.reset()


def test_a_decorated_function_has_the_same_past_in_every_process():
    def past(source):
        made = {}
        exec(f"def wrap(inner):\n    return lambda x: inner(x)\ndef f(x): return {source}", made)
        torch._dynamo.reset()
        torch.compile(made["wrap"](made["f"]), backend="eager")(torch.ones(3))
        return kernels._history()

    kernels.hash_closures_by_name()
    # Python hashes a function's constants, and `None` by its address. Here another constant stands for that.
    assert past("x + 1") == past("x + 2") != {}
    torch._dynamo.reset()


def test_inductor_picks_kernels_without_timing_them_in_every_compilation(monkeypatch):
    patches, said = [], []

    def compile_fx(graph, inputs, config_patches, **options):
        patches.append(config_patches["deterministic"])
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    wrapper = torch._TorchCompileInductorWrapper
    monkeypatch.setattr(wrapper, "__call__", wrapper.__call__)
    kernels.choose_without_timing(lambda text: said.append(text))
    for options in ({}, {"max_autotune": True}, {"deterministic": False}):
        torch.compile(lambda x: x + 1, options=options)(torch.ones(2))
    torch._dynamo.reset()
    assert patches == [True, True, False]
    assert len(said) == 1
