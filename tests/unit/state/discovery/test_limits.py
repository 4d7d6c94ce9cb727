"""What is refused, what is left alone, and what a snapshot does not pay for."""

import pytest
import torch

from closeranks.state import UnrestorableError
from closeranks.state.discovery import baseline, finder, values
from tests.support import loops
from tests.support.loops import Kind
from tests.unit.state.discovery.simulation import check, run

CR = "import closeranks as cr"


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("source = iter(list(range(99)))", "source"),
        (
            "source = itertools.cycle([1, 2, 3])\nfirst = [next(source) for _ in range(4)]",
            "source",
        ),
        ("source = map(abs, range(99))", "source"),
        (
            "def forever():\n    while True:\n        yield from range(50)\nsource = forever()\nnext(source)",
            "source",
        ),
        ("source = iter(torch.utils.data.DataLoader(range(99)))", "source"),
        ("source = (len(line) for line in open(__file__))", "source"),
        ("net.feeds = {'a': iter(range(99))}\nsource = net.feeds['a']", "net.feeds['a']"),
    ],
)
def test_an_iterator_that_moves_is_named(tmp_path, setup, name):
    snapshots = run(tmp_path, loops.source([Kind(setup, "x = x + next(source)")], "function")).snapshots
    assert not snapshots[0].unrestorable
    assert f"`{name.replace('net', 'model')}` is an iterator" in snapshots[1].unrestorable


def test_an_iterator_beside_the_steps_in_a_zip_is_named(tmp_path):
    text = loops.source([]).replace(
        "step in job.steps(STEPS, **options)", "step, n in zip(job.steps(STEPS), range(99))"
    )
    assert "argument 2 of the zip around job.steps" in run(tmp_path, text).snapshots[1].unrestorable


def test_a_survivor_stops_if_an_iterator_moved_after_the_snapshot(tmp_path):
    text = loops.source([Kind("extra = iter(range(9))", "if i == 5:\n    next(extra)")])
    with pytest.raises(UnrestorableError, match="`extra` is an iterator"):
        run(tmp_path, text, faults={(6, "top"): 4})


def test_an_iterator_that_each_step_makes_anew_is_no_state(tmp_path):
    fresh = Kind(
        "idle = iter(range(9))\nnet.eval()\nvars(net)",
        "if i % 2:\n    rows = (row for row in x)\n    x = x + sum([next(rows) for _ in range(2)])",
    )
    for form in ("module", "function"):
        check(tmp_path, loops.source([fresh], form), [5], {(6, "middle"): 2})


@pytest.mark.parametrize(
    ("loop", "is_refused"),
    [
        ("for n in range(3):\n    step = next(steps)", True),
        ("def work():\n    next(steps)\nfor n in range(3):\n    work()", True),
        ("for n in range(1):\n    while next(steps, None):\n        pass", False),
        ("for n in range(1):\n    while True:\n        if not next(steps, None):\n            break", False),
        ("for n in range(1):\n    for step in steps:\n        pass", False),
    ],
)
def test_a_for_statement_that_moves_with_the_steps_is_refused(tmp_path, loop, is_refused):
    job = run(tmp_path, f"from loop_kit import job\nsteps = job.steps(3)\n{loop}")
    assert ("the `for` statement around" in job.snapshots[1].unrestorable) == is_refused


@pytest.mark.parametrize(("stored", "here"), [("cuda:3", "cuda:7"), ("cuda", "cuda"), ("cpu", "cpu")])
def test_a_device_that_the_loop_kept_is_the_newcomers_own(stored, here):
    assert values.device_here(stored, torch.device("cuda:7")) == torch.device(here)


def test_two_names_for_one_bound_method_stay_one(tmp_path):
    """`copy.deepcopy` goes by identity, and Lightning copies each logged value's description."""
    shared = Kind("pair = []", "x = x + (not pair or pair[0] is pair[1])\npair = [net.forward] * 2")
    check(tmp_path, loops.source([shared]), [5], {(6, "middle"): 2})


def test_a_stream_in_state_answers_for_its_own_iterator(tmp_path):
    stream = Kind(
        "stream = Stream()",
        "x = x + 0.1 * next(stream)",
        outside="""
        class Stream:
            def __init__(self):
                self.load_state_dict({'place': 0})
            def __next__(self):
                self.place += 1
                return next(self.numbers)
            def state_dict(self):
                return {'place': self.place}
            def load_state_dict(self, state):
                self.place = state['place']
                self.numbers = iter(range(self.place, 99))
        """,
    )
    text = loops.source([stream]).replace("'opt': opt", "'opt': opt, 'stream': stream")
    check(tmp_path, text, [0, 5], {(3, "top"): 0, (6, "middle"): 2})


def test_a_graph_that_crosses_steps_cannot_be_used_in_silence(tmp_path):
    text = loops.source(
        [
            Kind(
                "total = 0\nw = nn.Parameter(torch.ones(()))",
                after="total = total + w * 2\nif i == 7:\n    total.backward()",
            )
        ]
    )
    with pytest.raises(UnrestorableError, match="`total` carries an autograd graph"):
        run(tmp_path, text, start=run(tmp_path, text).snapshots[4])


def test_what_is_marked_is_neither_restored_nor_refused(tmp_path):
    marked = Kind(
        "cache = cr.transient({})\nnet.colors = None\ncr.transient(net, 'colors')",
        after="cache[len(cache)] = 1\nnet.colors = iter(range(9))",
        result="len(cache)",
        outside=CR,
    )
    job = run(tmp_path, loops.source([marked]), faults={(6, "top"): 2})
    assert job.results["result0"] == str(loops.STEPS + 4)


def test_constants_and_leftovers_are_not_in_a_snapshot(tmp_path):
    large = Kind(
        "table = torch.ones(1 << 20)\narray = np.ones(1 << 20)\nteacher = nn.Linear(1024, 1024)",
        "rows = table[i:]\nlogits = table * loss_scale\nx = x + rows[0] + logits[0]",
        result="logits.sum()",
        outside="loss_scale = 2",
    )
    calm = check(tmp_path, loops.source([large], "function"), [5, loops.STEPS], {(7, "bottom"): 3})
    assert calm.snapshots[5].size < 100_000 < 4 << 20 < calm.snapshots[loops.STEPS].size < 5 << 20


def test_one_changed_element_shows(tmp_path):
    quiet = Kind(
        "table = torch.ones(1 << 18)", after="if i == 6:\n    table.numpy()[123_456] += 1", result="table"
    )
    check(tmp_path, loops.source([quiet]), [7], {(8, "top"): 2})


def test_a_first_change_that_cannot_be_undone_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "spare_host_memory", lambda: 1000)
    text = loops.source(
        [Kind("table = torch.ones(1 << 14)", after="if i >= 6:\n    table += 1", result="table")]
    )
    check(tmp_path, text, [2, 8], {(5, "top"): 1, (9, "top"): 7})
    with pytest.raises(UnrestorableError, match="`table` first changed after the last snapshot"):
        run(tmp_path, text, faults={(8, "top"): 2})


def test_long_lists_come_back(tmp_path):
    growing = Kind(
        "losses = [0.5]\npairs = []",
        after=(
            "losses += [i + n / 7 for n in range(5000)]\npairs += [(i, -0.0)] * 3000\nif i == 8:\n"
            "    losses[77] = 1"
        ),
        result="hash(tuple(losses)), repr(losses[77]), len(pairs), pairs[20_000]",
    )
    check(tmp_path, loops.source([growing]), [8, 10], {(10, "top"): 7})


def test_past_the_limit_it_refuses_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "MAX_ITEMS", 50_000)
    text = loops.source([Kind("corpus = [[0] * 1000 for _ in range(99)]", outside=CR)])
    with pytest.raises(UnrestorableError, match="`corpus` is too large"):
        run(tmp_path, text)
    assert run(tmp_path, text.replace("options = ", "cr.transient(corpus)\noptions = ")).results


def test_no_step_is_kept_alive(tmp_path):
    watching = Kind(
        "seen = cr.transient([])",
        "logits = None\nopt.zero_grad()\nassert not any(each() is not None for each in seen)",
        "logits = torch.ones(1 << 13)\nseen += [weakref.ref(logits), weakref.ref(net[0].weight.grad)]",
        outside=f"{CR}\nimport weakref",
    )
    assert run(tmp_path, loops.source([watching], "function")).results


def test_a_newcomer_may_lack_a_variable_of_the_set_up(tmp_path):
    guarded = Kind(
        "tallies = [[0], [0]]\nif job.is_first:\n    for tally in tallies:\n        pass",
        after="tallies[1][0] += 1",
        result="tallies",
    )
    text = loops.source([guarded])
    calm = run(tmp_path, text.replace("job.is_first", "True"))
    assert (
        run(tmp_path, text.replace("job.is_first", "False"), start=calm.snapshots[5]).results == calm.results
    )


_STATE_DICTS = {
    "opt": (
        "def state_dict(self):\n        for p in net.parameters():\n"
        "            p.grad = torch.zeros_like(p)\n        opt.step()"
    ),
    "odd.weight": "def state_dict(self):\n        self.weight.data += 1",
    "odd": "def state_dict(self):\n        self.calls = getattr(self, 'calls', 0) + 1",
}


@pytest.mark.parametrize("name", _STATE_DICTS)
def test_a_state_dict_that_changes_state_is_refused(tmp_path, name):
    odd = f"class Odd:\n    {_STATE_DICTS[name]}\n        return {{}}\n    load_state_dict = print"
    text = loops.source([Kind("odd = Odd()\nodd.weight = torch.ones(2)", outside=odd)])
    with pytest.raises(ValueError, match=f"the state_dict\\(\\) of state\\['odd'\\] changes `{name}`"):
        run(tmp_path, text.replace("'opt': opt", "'opt': opt, 'odd': odd"))


def test_a_state_dict_that_draws_leaves_the_generators_alone(tmp_path):
    odd = (
        "class Odd:\n    def state_dict(self):\n        torch.rand(1)\n        return {}\n"
        "    load_state_dict = print"
    )
    text = loops.source([Kind("odd = Odd()", outside=odd)])
    assert (
        run(tmp_path, text.replace("'opt': opt", "'opt': opt, 'odd': odd")).results
        == run(tmp_path, text).results
    )


TWO_LOOPS = """
import torch
from torch import nn
from loop_kit import batch, finish, job, point
def phase(net, history):
    opt = torch.optim.Adam(net.parameters(), lr=0.1)
    head = nn.Linear(8, 1)
    opt.add_param_group({'params': head.parameters()})
    for step in job.steps(6):
        with step:
            opt.zero_grad()
            head(net(batch(step)[0])).square().mean().backward()
            opt.step()
            history.append(step.index)
            point(step, 'bottom')
    return head
torch.manual_seed(0)
net, history = nn.Linear(8, 8), []
first = phase(net, history)
second = phase(net, history)
finish(weights=[net.weight, first.weight, second.weight], history=history)
"""


def test_a_later_loop_has_what_an_earlier_one_changed(tmp_path):
    check(tmp_path, TWO_LOOPS, [3, 100, 104], {(4, "bottom"): 1, (104, "bottom"): 102, (105, "bottom"): 100})


def test_tables_are_values(tmp_path):
    pytest.importorskip("pandas")
    tables = Kind(
        "rows = pd.DataFrame({'text': list('abcdefghijkl'), 'n': range(12)}, index=list('ABCDEFGHIJKL'))\n"
        "scores = pd.DataFrame({'loss': [0.5], 'tag': ['start']})\nalso = scores\njoined = pd.Series([1.0])",
        "x = x + 0.01 * (rows.loc['ABCDEFGHIJKL'[i], 'n'] + len(also) + joined.sum())",
        "scores.loc[len(scores)] = [loss.item(), 'step']\njoined = pd.concat([joined, pd.Series([0.5])])",
        "scores.to_csv(), str(scores.dtypes), joined.to_csv()",
        "import pandas as pd",
    )
    check(tmp_path, loops.source([tables]), [5], {(3, "top"): 0, (8, "bottom"): 4})


def test_a_models_config_and_a_metric_of_a_library_come_back(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("torchmetrics")
    libraries = Kind(
        "config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, n_positions=4)\n"
        "lm = transformers.GPT2LMHeadModel(config)\nmean = torchmetrics.MeanMetric()\n"
        "all_ = torchmetrics.CatMetric()",
        "outputs = lm(torch.tensor([[i % 9, 1]]), use_cache=True)\nx = x + outputs.logits.mean().detach()",
        "mean.update(loss.detach())\nall_.update(loss.detach())\nif i == 3:\n    lm.config.use_cache = False",
        "mean.compute(), all_.compute(), config.use_cache, outputs.logits",
        "import torchmetrics, transformers",
    )
    check(tmp_path, loops.source([libraries], "function"), [5, loops.STEPS], {(8, "bottom"): 2})


def test_a_change_to_one_of_many_samples_comes_back(tmp_path):
    many = Kind(
        "records = [{'n': n, 'seen': []} for n in range(5000)]\npairs = [(n, 'a') for n in range(5000)]",
        "x = x + 0.001 * (len(records[4321]['seen']) + records[700]['n'] + pairs[0][0])",
        "records[4321]['seen'].append(i)\nrecords[700]['n'] += 1\nif i == 4:\n    pairs.reverse()",
        "records[4321], pairs[:2]",
    )
    check(tmp_path, loops.source([many]), [6], {(7, "top"): 2})


@pytest.mark.parametrize(
    "name", ["__compiled_fn_1_d0b8_17df", "__compiled_fn_1_d0b8_17d4", "__resume_at_8_2"]
)
def test_what_dynamo_adds_to_a_module_is_no_state(tmp_path, name):
    compiling = Kind("", f"globals()[{name!r}] = eval('lambda: 0', {{'__name__': 'torch._dynamo.made'}})")
    assert not any(
        snapshot.unrestorable for snapshot in run(tmp_path, loops.source([compiling])).snapshots.values()
    )


def test_a_leftover_view_of_a_weight_that_was_updated_since_stops_nothing(tmp_path):
    rows = Kind("", "rows = list(next(net.parameters()).unbind())\nx = x + rows[0].detach().mean()")
    check(tmp_path, loops.source([rows]), [3], {(6, "top"): 4})


@pytest.mark.parametrize(
    "windows",
    [
        "torch.arange(1e6).unfold(0, 500_000, 1)",
        "np.lib.stride_tricks.as_strided(np.arange(1e6), (500_001, 500_000), (8, 8))",
        "torch.arange(1e6).expand(500_000, -1)",
    ],
)
def test_windows_that_count_terabytes_cost_only_the_memory_under_them(tmp_path, windows):
    sliding = Kind(
        f"windows = {windows}",
        "x = x + float(windows[i, 7]) / 99",
        "if i >= 6:\n    windows[0, 8 + i] += 1",
        result="windows[1, :30].tolist()",
    )
    calm = check(tmp_path, loops.source([sliding]), [5, 8], {(8, "top"): 2, (10, "top"): 9})
    assert calm.snapshots[5].size < 100_000 < calm.snapshots[8].size < 9 << 20
