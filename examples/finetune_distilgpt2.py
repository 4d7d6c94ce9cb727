"""Fine-tunes distilgpt2 on a text file. It needs `pip install transformers`.

closeranks run --nproc-per-node 2 --spares 1 examples/finetune_distilgpt2.py README.md --output runs/tuned
"""

import argparse
import hashlib
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import closeranks as cr

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="A name on the Hugging Face hub, or a folder."
)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--output", type=Path)
args = parser.parse_args()

# A spare waits in cr.init, so whatever needs no rank is best done before it.
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
windows = tokens.unfold(0, args.context, args.context)
network = AutoModelForCausalLM.from_pretrained(args.model).train()

job = cr.init()
torch.manual_seed(job.rank)
loader = DataLoader(windows, args.batch, sampler=DistributedSampler(windows, job.world_size, job.rank))
model = cr.replicate(network.to(job.device), groups=job.groups)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(args.steps, state=state, data=loader):
    with step:
        batch = step.batch.to(job.device)
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if job.rank == 0:
            print(f"step {step.index}: loss {loss.item():.3f}")

if job.rank == 0:
    digest = hashlib.sha256()
    for parameter in network.parameters():
        digest.update(parameter.detach().cpu().numpy())
    print("weights", digest.hexdigest())
    if args.output:
        network.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
