"""One job of protection.py. It reads its loss on every step, as most scripts do."""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import closeranks as cr
from closeranks.snapshot.policy import COMPARE_EVERY

LEFT_FREE = 1 << 30

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("model", choices=["llama", "gpt2"])
parser.add_argument("--tokens", type=int, required=True, help="In a rank's step.")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--warm-up", type=int, default=3, help="A GPU is quicker while it is cold.")
parser.add_argument("--replicate", action="store_true", help="DDP, in place of FSDP2.")
parser.add_argument("--fill", action="store_true", help="Take all memory but the steps' peak and 1 GB.")
parser.add_argument("--stock", action="store_true", help="Under --backend=stock, with no checks.")
args = parser.parse_args()
while not (args.folder / "go").exists():
    time.sleep(0.05)

job = cr.init()
if args.fill:
    peak = int((args.folder / "peak").read_text())
    torch.cuda.caching_allocator_alloc(torch.cuda.mem_get_info()[0] - peak - LEFT_FREE)
torch.manual_seed(0)
with job.device:
    if args.model == "llama":  # 1.24B parameters.
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 64000}
        net = LlamaForCausalLM(
            LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
        )
    else:  # distilgpt2's architecture.
        net = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
if args.replicate:
    model = cr.replicate(net, groups=job.groups)
else:
    model = cr.shard(net, groups=job.groups, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
context = 2048 if args.model == "llama" else 128
tokens = torch.randint(50000, (args.tokens // context, context), device=job.device)


def confirmed():
    """The step that a fault would go back to."""
    return getattr(getattr(job._loop, "_snapshots", None), "confirmed", 0)


def fresh_snapshots():
    """The steps in which a new one was first seen."""
    return [index for index in range(1, len(safe)) if safe[index] != safe[index - 1]]


def first_measured():
    """The step after the warm-up. That of closeranks lasts until both generations have been used."""
    if not is_ours:
        return args.warm_up
    return next((index + 1 for index in fresh_snapshots()[1:] if index >= args.warm_up), len(safe) + 1)


def is_over():
    """The measured steps are whole intervals between snapshots, so none is counted short."""
    has_enough = len(safe) >= first_measured() + args.steps
    return has_enough and (not is_ours or fresh_snapshots()[-1] == len(safe) - 1)


def at_risk(steps):
    return max(times[index + 1] - times[safe[index]] for index in steps)


def least_seconds(work):
    """Of the host and the device together, with nothing to hide behind."""
    spans = []
    for _ in range(5):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        spans.append(time.perf_counter() - began)
    return min(spans)


def cost_of_checks():
    """Seconds in a step. They are timed alone, since they are less than the noise between two jobs."""
    loop = job._loop
    contributions = loop._checks._contributions
    calls = contributions.of(loop.index - 1)
    inputs = [size for call in calls for size in call.sizes]
    memory = torch.zeros(max(inputs, default=0), device=job.device)
    return {
        "scan": least_seconds(lambda: loop.trained.scan().problem()) / COMPARE_EVERY,
        "comparison": least_seconds(lambda: loop._snapshots._checksum_replicas(0).digests()) / COMPARE_EVERY,
        "samples": least_seconds(lambda: [contributions._measured(memory[:size]) for size in inputs]),
    }


times = cr.transient([time.perf_counter()])
safe = cr.transient([])
state = {"model": model, "optimizer": optimizer}
is_ours = not args.stock
options = {} if is_ours else {"on_nonfinite": "keep"}
for step in job.steps(state=state, until=is_over, **options):
    with step:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=args.replicate and args.model == "llama"):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        safe.append(confirmed())
        optimizer.step()
        loss.item()
    times.append(time.perf_counter())

if job.rank == 0:
    first = first_measured()
    result = {
        "step": (times[-1] - times[first]) / (len(safe) - first),
        "steps": len(safe) - first,
        "warm_up": [first, times[first] - times[0]],
        "spans": [round((after - before) * 1e3) for before, after in pairwise(times)],
        "snapshots": len(set(safe[first - 1 :])) - 1,
        "at_risk": at_risk(range(first, len(safe))),
        "at_risk_in_warm_up": at_risk(range(first)),
        "peak": torch.cuda.max_memory_reserved(),
        "free": torch.cuda.mem_get_info()[0],
    }
    if is_ours:
        result["checks"] = cost_of_checks()
    (args.folder / "result.json").write_text(json.dumps(result))
