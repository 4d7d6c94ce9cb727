"""Writes training scripts that mix kinds of state, in the forms in which people write loops.

Every kind feeds back into the batch or the weights, so a kind that is lost changes the result. A script
imports `loop_kit`, which is real in tests/integration/exactness and simulated in tests/unit/state/discovery.
"""

import random
import zlib
from pathlib import Path
from textwrap import dedent, indent
from typing import NamedTuple

STEPS = 12
POINTS = ("top", "middle", "bottom")


class Kind(NamedTuple):
    setup: str = ""
    before: str = ""
    """It may change the batch `x`. `i` is the step's index."""
    after: str = ""
    """After the update."""
    result: str = "None"
    """An expression, for after the loop."""
    outside: str = ""
    """Definitions at the top of the file."""


KINDS = {
    "counter": Kind(
        "seen = 0",
        "opt.param_groups[0]['lr'] = 1e-2 * min(1, (seen + 1) / 9)",
        "seen += 1",
        "seen",
    ),
    "late_variable": Kind(
        after="if i == 5:\n    late = loss.item()", before="x = x + (late if i > 5 else 0)", result="late"
    ),
    "deleted_variable": Kind("warm = [0.5]", "x = x + (warm[0] if i < 7 else 0)", "if i == 6:\n    del warm"),
    "best_of_rank_0": Kind(
        "best = float('inf')",
        after="if job.rank == 0 and abs(i - 4) + loss.item() < best:\n    best = abs(i - 4) + loss.item()",
        result="best",
    ),
    "containers": Kind(
        "history = []\nalias = history\nrecent = collections.deque(maxlen=3)\n"
        "bins = collections.defaultdict(list)\n"
        "tags = {'first'}\norder = {'a': 1, 'b': 2, 'c': 3}\nvotes = collections.Counter()",
        "x = x + 0.01 * (len(alias) + sum(recent) + len(tags) + next(iter(order.values())) + votes[0])",
        """
        history.append({'step': i, 'loss': loss.detach(), 'pair': (i, [i])})
        recent.append(loss.item())
        bins[i % 2].append(np.float32(i))
        tags ^= {'first', i % 3}
        oldest = next(iter(order))
        order[oldest] = order.pop(oldest)
        votes[i % 3] += 1
        """,
        "history, alias is history, list(recent), dict(bins), sorted(map(str, tags)), list(order), "
        "dict(votes)",
    ),
    "shuffled_samples": Kind(
        "samples = [{'value': n / 200, 'uses': 0} for n in range(200)]\nfirst_sample = samples[0]",
        "x = x + samples[i]['value'] + first_sample['uses']\nsamples[i]['uses'] += 1",
        "if i % 4 == 3:\n    random.shuffle(samples)",
        "[s['value'] for s in samples[:5]], any(s is first_sample for s in samples)",
    ),
    "module_attribute": Kind(after="if i == 5:\n    net[2].p = 0.5", result="net[2].p"),
    "evaluation_mode": Kind(after="if i in (3, 8):\n    net[2].train(i == 8)"),
    "own_object": Kind(
        "meter = Meter()\nslotted = Slotted(0, [])",
        "x = x + 0.1 * meter.mean + 0.01 * (Meter.calls + slotted.count + len(slotted.phases))",
        "meter.add(loss.item())\nslotted.count += 1\nslotted.phases.append(Phase(i % 2))",
        "meter.mean, Meter.calls, slotted.count, [phase.name for phase in slotted.phases]",
        """
        class Meter:
            calls = 0
            mean = 0.0
            def add(self, value):
                Meter.calls += 1
                self.mean = 0.9 * self.mean + 0.1 * value
        @dataclasses.dataclass(slots=True)
        class Slotted:
            count: int
            phases: list
        class Phase(enum.Enum):
            EVEN = 0
            ODD = 1
        """,
    ),
    "object_made_in_the_loop": Kind(
        "tracker = None",
        "x = x + (tracker.total.sum() if tracker else 0) * 0.01",
        "if i == 4:\n    tracker = Tracker()\nif tracker:\n    tracker.head += loss.detach()",
        "tracker.total, tracker.me is tracker",
        """
        class Tracker:
            def __init__(self):
                self.total = torch.zeros(6)
                self.head = self.total[:2]
                self.me = self
        """,
    ),
    "closure": Kind(
        "tick = make_ticker()",
        "x = x + 0.01 * (tick() + remember(i))",
        result="tick()",
        outside="""
        def make_ticker():
            ticks = 0
            def tick():
                nonlocal ticks
                ticks += 1
                return ticks
            return tick
        def remember(value, seen=[]):
            seen.append(value)
            return len(seen)
        """,
    ),
    "module_beside_the_script": Kind(
        before="x = x + 0.01 * beside.advance()", result="beside.calls", outside="import beside"
    ),
    "installed_library": Kind(
        "warmup = Warmup()",
        "x = x + 0.01 * (warmup.next() + advance())",
        result="warmup.count",
        outside="from in_house import Warmup, advance",
    ),
    "module_imported_in_the_loop": Kind(
        before="if i >= 4:\n    import lazy\n    x = x + 0.01 * lazy.advance()"
    ),
    "own_generators": Kind(
        "pcg = np.random.default_rng(job.rank)\ntorchs = torch.Generator().manual_seed(job.rank)\n"
        "pythons = random.Random(job.rank)\nlegacy = np.random.RandomState(job.rank)\n"
        "ids = itertools.count()",
        """
        if i == 5:
            pcg = np.random.default_rng(pythons.randrange(99))
            torchs = torch.Generator().manual_seed(5)
            pythons = random.Random(5)
            legacy = np.random.RandomState(5)
        x = x + 0.1 * (pcg.normal() + pythons.gauss() + legacy.randn())
        x = x + 0.1 * torch.randn(x.shape, generator=torchs)
        x = x + 0.01 * next(ids)
        """,
    ),
    "scheduler": Kind(
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=STEPS + 1)",
        after="scheduler.step()",
        result="scheduler.get_last_lr()",
    ),
    "scheduler_made_in_the_loop": Kind(
        after="""
        if i == 4:
            decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.8**n)
        if i > 4:
            decay.step()
        """,
        result="decay.last_epoch",
    ),
    "second_optimizer_and_scaler": Kind(
        "probe = nn.Linear(8, 1)\nprobe_opt = torch.optim.Adam(probe.parameters())\n"
        "scaler = torch.amp.GradScaler('cpu', init_scale=4.0, growth_interval=3)",
        "x = x + probe.bias.detach()",
        "probe_opt.zero_grad()\nscaler.scale(probe(x).square().mean()).backward()\nscaler.step(probe_opt)\nscaler.update()",
        "probe.weight, scaler.get_scale()",
    ),
    "optimizer_made_in_the_loop": Kind(
        after="""
        if i == 3:
            offset = nn.Parameter(torch.ones(8))
            offset_opt = torch.optim.Adam([offset], lr=0.1)
        if i >= 3:
            offset_opt.zero_grad()
            (offset * x).square().mean().backward()
            offset_opt.step()
        """,
        result="offset",
    ),
    "averaged_model": Kind(
        "ema = torch.optim.swa_utils.AveragedModel(net[0])",
        after="if i >= 4:\n    ema.update_parameters(net[0])",
        result="ema.module.weight, ema.n_averaged",
    ),
    "average_after_a_warm_up": Kind(
        "late_ema = None",
        after="""
        if i == 2:
            blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
            late_ema = torch.optim.swa_utils.AveragedModel(net[0], multi_avg_fn=blend)
        if late_ema is not None:
            late_ema.update_parameters(net[0])
        """,
        result="late_ema.module.weight",
    ),
    "average_by_id": Kind(
        "shadow = {}",
        after="""
        for weight in net[0].parameters():
            shadow[id(weight)] = 0.9 * shadow.get(id(weight), 0) + 0.1 * weight.detach()
        """,
        result="[shadow[id(weight)] for weight in net[0].parameters()]",
    ),
    "large_buffer": Kind(
        "memory = nn.Module()\nmemory.register_buffer('bank', torch.zeros(8192, 8), persistent=False)\n"
        "bank_top = memory.bank[:8]",
        "x = x - memory.bank.sum(0) / 100 + bank_top[0]",
        "if i >= 3:\n    memory.bank[(i - 3) * 4 :][:4] = x",
        "memory.bank",
    ),
    "arrays": Kind(
        "priorities = np.ones(5000)\nstrided = np.zeros((4, 6))[:, ::2]\nconstant = np.arange(50_000.0)",
        "x = x + 0.01 * float(priorities[:20].sum() + strided.sum() + constant[i])",
        "priorities[i] = loss.item()\nstrided[i % 4] += 1\nif i == 2:\n    window = priorities[15:18]\n"
        "if i > 2:\n    window += 1",
        "priorities, strided",
    ),
    "writes_through_data": Kind(before="net[0].weight.data[i % 4] *= 0.9"),
    "swapped_data": Kind(
        "spare = torch.zeros_like(net[0].bias)",
        after="if i % 3 == 2:\n    net[0].bias.data, spare.data = spare.data, net[0].bias.data",
        result="spare",
    ),
    "added_parameter_group": Kind(
        "gain = nn.Parameter(torch.ones(8))",
        "x = x * gain",
        "if i == 5:\n    opt.add_param_group({'params': [gain], 'lr': 0.1, 'initial_lr': 0.1})",
        "gain, gain.grad",
    ),
    "gradients_that_pile_up": Kind(
        "pile = nn.Parameter(torch.ones(64, 128))",
        "x = x + (0 if pile.grad is None else pile.grad.mean())",
        "(pile * x.mean().detach()).sum().backward()",
        "pile.grad",
    ),
    "unfreezing": Kind(
        "thawed = nn.Parameter(torch.ones(8), requires_grad=False)",
        "x = x * thawed",
        "if i == 4:\n    thawed.requires_grad_(True)",
        "thawed.grad",
    ),
    "hooks": Kind(
        "early = net[1].register_forward_hook(lambda module, inputs, output: output * 0.9)\nboost = [1.0]",
        after="""
        boost[0] += 0.01
        if i == 3:
            handle = net[1].register_forward_hook(lambda module, inputs, output: output * boost[0])
            net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        if i == 5:
            early.remove()
        if i == 7:
            net[1].register_forward_hook(functools.partial(shifted, by=0.1))
        if i == 9:
            handle.remove()
        """,
        outside="def shifted(module, inputs, output, by):\n    return output + by",
    ),
    "swapped_module": Kind(
        after="if i == 6:\n    net[1] = nn.Sequential(nn.GELU(), nn.LayerNorm(16, elementwise_affine=False))"
    ),
    "global_switch": Kind(
        before=(
            "x = x + (torch.get_float32_matmul_precision() == 'high') + "
            "torch.is_deterministic_algorithms_warn_only_enabled()"
        ),
        after="if i in (4, 9):\n    torch.set_float32_matmul_precision('high' if i == 4 else 'highest')\n"
        "    torch.use_deterministic_algorithms(i == 4, warn_only=i == 4)",
    ),
    "file_that_is_read": Kind("lines = open(__file__)", "x = x + 0.001 * len(lines.readline())"),
    "interfaces_and_weak_dicts": Kind(
        "progress = Progress()\nby_weight = weakref.WeakKeyDictionary()\nseeds = np.random.SeedSequence(1)",
        "x = x + 0.01 * (progress.count + by_weight.get(net[0], 0) + "
        "np.random.default_rng(seeds.spawn(1)[0]).random())",
        "progress.count += 1\nby_weight[net[0]] = i",
        outside="""
        import weakref
        from torch.distributed.checkpoint.stateful import Stateful
        class Progress(Stateful):
            count = 0
        """,
    ),
    "junk": Kind(
        "log = open(os.devnull, 'w')\nlogger = logging.getLogger('train')\nlock = threading.Lock()\n"
        "began = time.time()",
        after="""
        logits = net[0](x).repeat(4096, 1)
        pieces = iter(logits.chunk(2))
        next(pieces)
        try:
            raise KeyError(i)
        except KeyError as error:
            last_error = error
        with lock:
            print(time.time() - began, file=log)
        began = time.time()
        logger.debug('step %d', i)
        if i == 2:
            bar = tqdm.tqdm(disable=True)
        if i >= 2:
            bar.update()
        """,
        result="logits.sum(), logits.requires_grad",
        outside="import tqdm",
    ),
}
_CLASHES = [
    {"scheduler", "added_parameter_group"},
    {"scheduler_made_in_the_loop", "added_parameter_group"},
    {"scheduler_made_in_the_loop", "scheduler"},
    {"hooks", "swapped_module"},
]

_HEAD = """\
import collections, dataclasses, enum, functools, itertools, logging, os, random, threading, time
import numpy as np
import torch
from torch import nn
from loop_kit import batch, finish, job, point, replicate
STEPS = {steps}
{outside}
"""
_SETUP = """\
torch.manual_seed(0)
random.seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
model = replicate(net)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
{setup}
options = {options}
"""
_STEP = """\
point(step, 'top')
x, y = batch(step)
{before}
opt.zero_grad()
loss = nn.functional.mse_loss(model(x), y)
loss.backward()
point(step, 'middle')
opt.step()
x = x.detach()
{after}
point(step, 'bottom')
"""
_FINISH = "finish(weights=list(net.parameters()), loss=loss, last=step.index, {results})\n"
_FOR = "for step in job.steps(STEPS, **options):\n    i = step.index\n    with step:\n"


def _in(text, levels=1):
    return indent(text, "    " * levels)


FORMS = {
    "module": lambda setup, step, end: setup + _FOR + _in(step, 2) + end,
    "function": lambda setup, step, end: (
        "def main():\n" + _in(setup + _FOR + _in(step, 2) + end) + "main()\n"
    ),
    "method": lambda setup, step, end: (
        "class Trainer:\n    def fit(self):\n"
        + _in(setup + _FOR + _in(step, 2) + end, 2)
        + "Trainer().fit()\n"
    ),
    "enumerate": lambda setup, step, end: (
        "import tqdm\ndef numbered(options):\n"
        "    return enumerate(tqdm.tqdm(job.steps(STEPS, **options), disable=True))\n"
        "def main():\n"
        + _in(setup + "for i, step in numbered(options):\n    with step:\n" + _in(step, 2) + end)
        + "main()\n"
    ),
    "generator": lambda setup, step, end: (
        "def counted(options):\n    done = 0\n    for step in job.steps(STEPS, **options):\n"
        "        yield done, step\n        done += 1\n"
        "def main():\n"
        + _in(setup + "for i, step in counted(options):\n    with step:\n" + _in(step, 2) + end)
        + "main()\n"
    ),
}
_COUNTER = "calls = 0\ndef advance():\n    global calls\n    calls += 1\n    return calls\n"
_LIBRARY = _COUNTER + (
    "class Warmup:\n    count = 0\n    def next(self):\n        self.count += 1\n        return self.count\n"
)
HELPERS = {"beside.py": _COUNTER, "lazy.py": _COUNTER, "site-packages/in_house.py": _LIBRARY}


def source(kinds, form="module", *, declared=True, options=""):
    chosen = [KINDS[kind] if isinstance(kind, str) else kind for kind in kinds]

    def joined(field):
        return "\n".join(dedent(getattr(kind, field)).strip("\n") for kind in chosen)

    state = "state={'model': model, 'opt': opt}, " if declared else ""
    results = ", ".join(f"result{number}=({kind.result})" for number, kind in enumerate(chosen))
    return _HEAD.format(steps=STEPS, outside=joined("outside")) + FORMS[form](
        _SETUP.format(setup=joined("setup"), options=f"dict({state}{options})"),
        _STEP.format(before=joined("before"), after=joined("after")),
        _FINISH.format(results=results),
    )


def write(folder, text):
    """Returns the script. `folder` and its site-packages must be on the path."""
    for name, contents in {**HELPERS, "train.py": text}.items():
        path = Path(folder) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
    return Path(folder) / "train.py"


def compatible(kinds):
    chosen = []
    for kind in kinds:
        if not any({kind, other} in _CLASHES for other in chosen):
            chosen.append(kind)
    return chosen


def generated(seed, count=8, options=""):
    """A script with `count` kinds or a few less, and the generator for whatever else the caller chooses."""
    chooser = random.Random(seed)
    kinds = compatible(chooser.sample(sorted(KINDS), count))
    text = source(kinds, chooser.choice(sorted(FORMS)), declared=chooser.random() < 0.5, options=options)
    return text, chooser


def spelled(value):
    """Plain data that tells apart any two values which differ in a bit."""
    if hasattr(value, "detach"):
        value = getattr(value, "to_local", lambda: value)().detach().cpu().numpy()
    if hasattr(value, "tobytes"):
        return [str(value.dtype), list(value.shape), zlib.crc32(value.tobytes())]
    if isinstance(value, dict):
        return [[spelled(key), spelled(item)] for key, item in value.items()]
    return [spelled(item) for item in value] if isinstance(value, list | tuple) else repr(value)
