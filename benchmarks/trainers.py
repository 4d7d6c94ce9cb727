"""A step of a framework's trainer: stock under torchrun, and ours under closeranks run.

python benchmarks/trainers.py transformers lightning [--layers 16 --width 2048 --tokens 16384 --steps 40]

The defaults make a Llama of 1.1B parameters with random weights, for one large GPU. All jobs import their
libraries at once, and then train one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

WARM_UP = 20
MAX_STEPS = 1000
CONTEXT = 512
KINDS = ("stock", "closeranks")


class Stopwatch:
    """For closeranks it runs from one snapshot to another, once both generations have been used."""

    def __init__(self, options, job):
        self.options = options
        self.job = job
        self.steps = 0
        self.confirmed = set()
        self.result = {}

    def is_done_after_step(self):
        self.steps += 1
        if self.job is not None:
            latest = self.job._loop._snapshots.confirmed
            is_fresh = latest not in self.confirmed
            self.confirmed.add(latest)
            if not is_fresh or len(self.confirmed) < 3:
                return False
        result = self.result
        if not result:
            if self.steps >= WARM_UP:
                result.update(warm_up=self.steps, start=self.now(), earlier=len(self.confirmed))
            return False
        result["steps"] = self.steps - result["warm_up"]
        if result["steps"] < self.options.steps:
            return False
        result["step"] = (self.now() - result["start"]) / result["steps"]
        result["snapshots"] = len(self.confirmed) - result["earlier"]
        return True

    @staticmethod
    def now():
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def begin(options):
    """Waits for this job's turn."""
    import closeranks as cr

    while not (options.folder / "go").exists():
        time.sleep(0.05)
    if options.kind == "stock":
        return Stopwatch(options, None)
    return cr.transient(Stopwatch(options, cr.init()))


def llama_and_rows(options, model_class, device):
    import torch

    width = options.width
    config = model_class.config_class(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=options.layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    with torch.device(device):
        model = model_class(config)
    return model, [{"input_ids": ids, "labels": ids} for ids in torch.randint(8 * width, (4096, CONTEXT))]


def train_transformers(options):
    import torch
    from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

    if options.kind == "closeranks":
        from closeranks.integrations.transformers import Trainer
    stopwatch = begin(options)
    has_gpu = torch.cuda.is_available()

    class Timing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = stopwatch.is_done_after_step()

    args = TrainingArguments(
        str(options.folder),
        max_steps=MAX_STEPS,
        per_device_train_batch_size=options.tokens // CONTEXT,
        save_strategy="no",
        logging_steps=10,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        disable_tqdm=True,
    )
    model, rows = llama_and_rows(options, LlamaForCausalLM, args.device)
    Trainer(model, args, train_dataset=rows, callbacks=[Timing()]).train()
    return stopwatch.result


def train_lightning(options):
    import torch
    from lightning.pytorch import LightningModule, Trainer
    from transformers import LlamaForCausalLM

    if options.kind == "closeranks":
        from closeranks.integrations.lightning import Trainer
    stopwatch = begin(options)
    has_gpu = torch.cuda.is_available()

    class Module(LightningModule):
        def training_step(self, batch):
            loss = self.llama(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=has_gpu)

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = stopwatch.is_done_after_step()

    module = Module()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu"
    module.llama, rows = llama_and_rows(options, LlamaForCausalLM, device)
    trainer = Trainer(
        default_root_dir=options.folder,
        devices=options.ranks,
        strategy="ddp",
        precision="bf16-mixed" if has_gpu else None,
        max_steps=MAX_STEPS,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, options.tokens // CONTEXT, shuffle=True))
    return stopwatch.result


CASES = {"transformers": train_transformers, "lightning": train_lightning}


def start(stack, case, kind, options):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    launcher = ["closeranks", "run", "--spares=0", f"--run-dir={folder}/run"]
    if kind == "stock":
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", *launcher, f"--nproc-per-node={options.ranks}", __file__, *sys.argv[1:]]
    command += [f"--case={case}", f"--kind={kind}", f"--folder={folder}"]
    console = stack.enter_context((folder / "console.txt").open("w"))
    process = stack.enter_context(subprocess.Popen(command, stdout=console, stderr=subprocess.STDOUT))
    stack.callback(process.terminate)
    return process, folder


def finish(process, folder):
    (folder / "go").touch()
    if process.wait():
        sys.exit((folder / "console.txt").read_text())
    return json.loads((folder / "result.json").read_text())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+", choices=CASES)
    for name, default in {"layers": 16, "width": 2048, "tokens": 16384, "steps": 40, "ranks": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--kind", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.kind:
        result = CASES[options.case](options)
        if os.environ["RANK"] == "0":
            (options.folder / "result.json").write_text(json.dumps(result))
        return
    with ExitStack() as stack:
        jobs = {case: [start(stack, case, kind, options) for kind in KINDS] for case in options.cases}
        for case, pair in jobs.items():
            stock, ours = (finish(*job) for job in pair)
            print(
                f"{case}: {ours['step'] * 1e3:.1f} ms a step, stock {stock['step'] * 1e3:.1f} ms "
                f"({ours['step'] / stock['step'] - 1:+.2%}); {ours['snapshots']} snapshots in "
                f"{ours['steps']} steps, after a warm-up of {ours['warm_up']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
