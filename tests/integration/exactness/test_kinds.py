"""The kinds of state that need real ranks. tests/unit/state/discovery has each of the others alone."""

import pytest

from tests.integration.exactness.jobs import calm_and_rough, launch
from tests.support import harness, loops
from tests.support.harness import kill
from tests.support.loops import Kind

DIST = "import torch.distributed as dist\nfrom saboteur import FOLDER, reach"
KINDS = {
    "communication_hook": Kind(
        "compression = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)\n"
        "model.register_comm_hook(compression, powerSGD_hook.powerSGD_hook)\ndel compression",
        outside="from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook",
    ),
    "local_sgd": Kind(
        "local = replicate(nn.Linear(8, 1024))\n"
        "local_opt = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9)",
        after="""
        local_opt.zero_grad()
        with local.no_sync() if i >= 6 else contextlib.nullcontext():
            local(x).square().mean().backward()
        local_opt.step()
        """,
        result="local.module.weight",
        outside="import contextlib",
    ),
    "clipping_over_gradients_that_no_optimizer_clears": Kind(
        "tuned = replicate(nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1)))\n"
        "head_opt = torch.optim.SGD(tuned.module[1].parameters(), lr=0.1)",
        after="""
        head_opt.zero_grad()
        tuned(x).square().mean().backward()
        nn.utils.clip_grad_norm_(tuned.parameters(), 0.5)
        head_opt.step()
        """,
        result="tuned.module[1].weight, tuned.module[0].weight.grad",
    ),
    "evaluation_that_steers": Kind(
        "plateau = 0",
        "x = x + plateau",
        """
        if i % 5 == 4:
            with job.pause('evaluation'):
                reach('evaluation')
                score = loss.detach().clone()
                dist.all_reduce(score)
                plateau = 0.01 * score.item()
        """,
        "plateau",
        DIST,
    ),
    "validation_with_persistent_workers": Kind(
        "validation = torch.utils.data.DataLoader(Jittered(), 2, True, num_workers=1, "
        "persistent_workers=True)\nnext(iter(validation))\nvalidated = []",
        after="if i % 3 == 0:\n    validated.append(torch.cat(list(validation)))",
        result="validated",
        outside="""
        class Jittered(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index + torch.rand(())
        """,
    ),
    "logs_that_all_ranks_share": Kind(
        "held_log = open(FOLDER / 'held.log', 'a')",
        after="""
        print(job.rank, i, loss.item(), file=held_log, flush=i % 2)
        with open(FOLDER / 'predictions.bin', 'ab', buffering=0) as raw_log:
            raw_log.write(f'{i}\\n'.encode())
        if i > 4:
            with open(FOLDER / 'late.log', 'a') as late_log:
                print('evaluated', file=late_log)
        """,
        result="[sorted((FOLDER / name).read_text().splitlines()) "
        "for name in ('held.log', 'predictions.bin', 'late.log')]",
    ),
    "best_model_file": Kind(
        "lowest = float('inf')",
        after="""
        if job.rank == 0 and abs(i - 5) < lowest:
            lowest = abs(i - 5)
            torch.save({'step': i, 'weight': net[0].weight}, FOLDER / 'best.pt')
        """,
        result="job.rank == 0 and torch.load(FOLDER / 'best.pt')",
    ),
    "files_that_are_read_back": Kind(
        "mine = FOLDER / f'files{job.rank}'\nmine.mkdir(exist_ok=True)\n"
        "(mine / 'table.csv').write_text('head\\n')",
        after="""
        scores = json.loads((mine / 'scores.json').read_text()) if i else []
        (mine / 'scores.json').write_text(json.dumps([*scores, loss.item()]))
        (mine / f'step{i}').mkdir()
        torch.save(net.state_dict(), mine / f'step{i}' / 'weights.pt')
        if i >= 2:
            shutil.rmtree(mine / f'step{i - 2}')
        with open(mine / 'table.csv', 'a') as table:
            print(i, file=table)
        """,
        result="sorted((each.name, each.is_file() and each.read_text()) for each in mine.iterdir())",
        outside="import json, shutil",
    ),
    "memory_maps": Kind(
        "maps = [FOLDER / f'{name}{job.rank}.map' for name in ('early', 'late', 'total')]\n"
        "early_map = np.memmap(maps[0], float, 'w+', shape=STEPS)\nlate_map = None",
        after="""
        if late_map is None:
            late_map = np.memmap(maps[1], float, 'w+', shape=STEPS)
        early_map[i] = late_map[i] = loss.item()
        np.memmap(maps[2], float, 'r+' if i else 'w+', shape=1)[0] += loss.item()
        """,
        result="[np.fromfile(path).tolist() for path in maps]",
    ),
    "logs_that_are_opened_on_first_use": Kind(
        "log_stack = contextlib.ExitStack()\nsheet = sheet_rows = None",
        after="""
        if sheet_rows is None:
            sheet = log_stack.enter_context(open(FOLDER / f'sheet{job.rank}', 'w', newline=''))
            sheet_rows = csv.DictWriter(sheet, ['step', 'loss'], delimiter=';')
            sheet_rows.writeheader()
        sheet_rows.writerow({'step': i, 'loss': loss.item()})
        """,
        result="log_stack.close(), (FOLDER / f'sheet{job.rank}').read_text()",
        outside="import contextlib, csv",
    ),
    "stores_that_the_set_up_empties": Kind(
        "db = sqlite3.connect(FOLDER / f'db{job.rank}')\n"
        "db.executescript('drop table if exists losses; create table losses (step primary key, loss)')\n"
        "db.execute('delete from losses')\nshelf = shelve.open(str(FOLDER / f'shelf{job.rank}'), 'n')",
        after="""
        db.execute('replace into losses values (?, ?)', (i, loss.item()))
        i % 10 == 9 and db.commit()
        shelf[str(i)] = loss.item()
        """,
        result="db.execute('select * from losses order by step').fetchall(), sorted(shelf.items())",
        outside="import shelve, sqlite3",
    ),
    "rows_of_a_run": Kind(
        "runs = sqlite3.connect(FOLDER / 'runs', 60, isolation_level=None)\n"
        "runs.execute('create table if not exists runs (rank)')\n"
        "runs.execute('create table if not exists steps (run, n)')\n"
        "run_id = runs.execute('insert into runs values (?)', [job.rank]).lastrowid",
        after="runs.execute('insert into steps values (?, ?)', (run_id, i))",
        result="runs.execute('select n from steps join runs on run = runs.rowid and rank = ?', [job.rank])"
        ".fetchall()",
    ),
    "logs_that_roll_over_or_wait": Kind(
        "rolled = logging.Logger('rolled')\n"
        "rolled.addHandler(RotatingFileHandler(FOLDER / f'rolled{job.rank}', maxBytes=5, backupCount=9))\n"
        "rolled.addHandler(MemoryHandler(5, target=logging.FileHandler(FOLDER / f'rolled{job.rank}.kept')))",
        after="rolled.info(i)",
        result="rolled.handlers[1].flush(), "
        "sorted((each.name, each.read_text()) for each in FOLDER.glob(f'rolled{job.rank}*'))",
        outside="from logging.handlers import MemoryHandler, RotatingFileHandler",
    ),
    "save_in_the_background": Kind(
        "background_saver = ThreadPoolExecutor(1)",
        after="i == 7 and background_saver.submit(save_slowly, FOLDER / f'background{job.rank}')",
        result="background_saver.shutdown(), (FOLDER / f'background{job.rank}').exists()",
        outside="""
        from concurrent.futures import ThreadPoolExecutor
        def save_slowly(path):
            time.sleep(1)
            path.write_text('weights')
        """,
    ),
    "tensor_over_a_map": Kind(
        "tally_path = FOLDER / f'tally{job.rank}'\n"
        "mapped_tally = torch.from_numpy(np.memmap(tally_path, float, 'w+', shape=1))",
        after="mapped_tally += i",
        result="np.fromfile(tally_path).tolist()",
    ),
    "logging_that_is_set_up_on_first_use": Kind(
        "diary = None\ndiaries = [FOLDER / f'{name}{job.rank}' for name in ('diary', 'delayed', 'cached')]\n"
        "logging.getLogger('delayed').addHandler(logging.FileHandler(diaries[1], 'w', delay=True))",
        after="""
        if diary is None and i:
            diary = logging.getLogger('diary')
            diary.setLevel('INFO')
            diary.addHandler(logging.FileHandler(diaries[0], 'w'))
            diary.handlers[0].setFormatter(logging.Formatter('{levelname} {message}', style='{'))
        diary and diary.info('%d', i)
        logging.getLogger('delayed').warning('%d', i)
        cached_logger(diaries[2]).warning('%d', i)
        """,
        result="[path.read_text() for path in diaries]",
        outside="""
        @functools.cache
        def cached_logger(path):
            logging.getLogger('cached').addHandler(logging.FileHandler(path))
            return logging.getLogger('cached')
        """,
    ),
    "table_whose_header_grows": Kind(
        "widened = open(FOLDER / f'progress{job.rank}', 'w+t')\nwidened.write('step\\n')",
        after="""
        if i in (5, 8):
            widened.seek(0)
            widened_lines = widened.read().splitlines()
            widened.seek(0)
            widened.writelines(f'{line},{i}\\n' for line in widened_lines)
        widened.write(f'{i}\\n')
        """,
        result="widened.seek(0), widened.read()",
    ),
    "export_in_the_last_step": Kind(
        after="""
        if job.rank == 1 and i == STEPS - 1:
            reach('export')
            torch.save(net.state_dict(), FOLDER / 'final.pt')
        """,
        result="job.rank == 1 and torch.load(FOLDER / 'final.pt')",
    ),
    "plumbing": Kind(
        "pool = set('abcdefgh')\ndelayed = queue.Queue()\nnotes = logging.Logger('notes')\n"
        "notes.addHandler(logging.FileHandler(FOLDER / f'notes{job.rank}'))",
        "pool.add(f'item {i}')\ndelayed.put(len(pool.pop()) + augmenter().random())\n"
        "x = x + 0.01 * (delayed.get() if i > 2 else 0) + int(os.environ.get('PHASE', 0))",
        "notes.info('%d %s', i, loss.item())\nif i == 3:\n    os.environ['PHASE'] = '1'",
        "list(pool), (FOLDER / f'notes{job.rank}').read_text()",
        "import queue\n@functools.cache\ndef augmenter():\n    return random.Random(0)",
    ),
    "data_set_that_the_loop_changes": Kind(
        "noisy = Noisy()\nloader = torch.utils.data.DataLoader(noisy, 4, "
        "sampler=torch.utils.data.DistributedSampler(noisy))",
        "x = x + step.batch",
        "if i == 6:\n    noisy.noise = 0.5",
        "noisy.noise",
        """
        class Noisy(torch.utils.data.Dataset):
            noise = 0.0
            def __len__(self):
                return 40
            def __getitem__(self, index):
                return index / 40 + self.noise * torch.randn(8)
        """,
    ),
}
EVERYWHERE = loops.compatible(loops.KINDS)
NAMES = [*EVERYWHERE, *KINDS]
FAULTS = [
    kill(1, "top", 2),
    kill(1, "evaluation", 4),
    kill(0, "middle", 7),
    kill(1, "bottom", 9),
    kill(0, "bottom", loops.STEPS - 1),
    kill(1, "export"),
]


@pytest.fixture(scope="module")
def all_kinds(tmp_path_factory):
    kinds = [*EVERYWHERE, *KINDS.values()]
    text = loops.source(kinds, "function", declared=False, options="data=loader, snapshot_every=4")
    return calm_and_rough(tmp_path_factory.mktemp("kinds"), text, FAULTS)


@pytest.mark.parametrize("name", NAMES)
def test_a_kind_comes_back_on_each_rank(all_kinds, name):
    keys = [f"result{NAMES.index(name)}", "weights", "loss", "last"]
    calm, rough = ([[rank[key] for key in keys] for rank in run] for run in all_kinds)
    assert rough == calm


SHARDED = [
    Kind(
        "average = [weight.detach().clone() for weight in net.parameters()]",
        """
        for weight in net.parameters():
            weight.data.to_local().data.mul_(0.99)
        """,
        """
        if i == 3:
            model.set_reshard_after_forward(True)
            model.set_gradient_divide_factor(4.0)
        for mean, weight in zip(average, net.parameters()):
            mean.lerp_(weight.detach(), 0.1)
        """,
        "average",
    ),
    "counter",
    "scheduler",
]


def test_fsdp_switches_and_a_sharded_average(tmp_path):
    text = loops.source(SHARDED, declared=False, options="snapshot_every=5")
    calm, rough = calm_and_rough(tmp_path, text, [kill(1, "bottom", 4), kill(0, "middle", 8)], wrapper="fsdp")
    assert rough == calm


def test_a_checkpoint_holds_what_the_loop_changed_and_no_constant(tmp_path):
    kinds = [
        Kind("constant = 1", result="constant"),
        "counter",
        "added_parameter_group",
        "hooks",
        "large_buffer",
        KINDS["plumbing"]._replace(result="list(pool)", outside=f"{DIST}\n{KINDS['plumbing'].outside}"),
    ]
    text = loops.source(kinds, declared=False, options=f"checkpoint_dir={str(tmp_path / 'saved')!r}")
    whole = launch(
        tmp_path / "whole", text.replace(str(tmp_path / "saved"), str(tmp_path / "other")), spares=0
    )
    launch(tmp_path / "first", text.replace(f"STEPS = {loops.STEPS}", "STEPS = 8"), spares=0)
    resumed = launch(tmp_path / "second", text.replace("constant = 1", "constant = 2"), spares=0)
    assert "at step 8" in resumed.output
    assert resumed.results() == [results | {"result0": "2"} for results in whole.results()]


def test_an_iterator_is_refused_at_once_by_name(tmp_path):
    own = Kind("batches = iter(torch.utils.data.DataLoader(range(99)))", "x = x + next(batches)")
    run = launch(tmp_path, loops.source([own]), start=harness.launch_to_failure, spares=0)
    assert "`batches` is an iterator" in run.output and "data=" in run.output


def test_an_iterator_that_shows_late_stops_only_the_fault_that_needs_it(tmp_path):
    late = Kind("extra = iter(range(99))", "if i == 5:\n    x = x + next(extra)")
    faults = [kill(1, "top", 3), kill(1, "top", 9)]
    text = loops.source([late], options="snapshot_every=1")
    run = launch(tmp_path, text, start=harness.launch_to_failure, faults=faults)
    assert len(run.events("recovered")) == 1
    assert "cannot go back to step 9" in run.output and "`extra` is an iterator" in run.output


def test_a_checkpoint_that_lacks_an_iterator_resumes_only_when_told_to(tmp_path):
    late = Kind("extra = iter(range(99))", "if i == 5:\n    x = x + next(extra)")
    text = loops.source([late], options=f"checkpoint_dir={str(tmp_path / 'saved')!r}")
    launch(tmp_path / "first", text.replace(f"STEPS = {loops.STEPS}", "STEPS = 8"), spares=0)
    refused = launch(tmp_path / "second", text, start=harness.launch_to_failure, spares=0)
    assert "would not be exact" in refused.output and "`extra` is an iterator" in refused.output
    (tmp_path / "saved" / "step-00000008" / "resume-anyway").touch()
    assert "at step 8" in launch(tmp_path / "third", text, spares=0).output


def test_a_state_dict_that_communicates_is_refused(tmp_path):
    gathering = Kind(
        "net.register_state_dict_pre_hook(lambda *_: dist.all_reduce(torch.ones(1)))", outside=DIST
    )
    run = launch(tmp_path, loops.source([gathering]), start=harness.launch_to_failure, spares=0)
    assert "the state_dict() of state['model'] makes a collective" in run.output


@pytest.mark.gpu
def test_found_state_on_a_device(tmp_path):
    on_device = Kind(
        "bank = torch.zeros(8192, 8, device=job.device)\nconstant = torch.ones(1 << 18, device=job.device)\n"
        "noise = torch.Generator(job.device).manual_seed(job.rank)",
        "x = x + bank.mean() + constant[i] * torch.randn((), generator=noise, device=job.device)",
        "if i >= 5:\n    bank[i] = x[0]",
        "bank",
    )
    kinds = [on_device, "counter", "containers", "averaged_model", "average_by_id", "swapped_data", "hooks"]
    text = loops.source(kinds, "function", declared=False, options="snapshot_every=4")
    calm, rough = calm_and_rough(tmp_path, text, [kill(1, "middle", 7), kill(0, "bottom", 10)], gpu=True)
    assert rough == calm
