"""A sharded trainer that teaches a Hugging Face model a new colour for each version, and publishes it.

closeranks run --nproc-per-node 2 trainer.py /tmp/policy
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import closeranks as cr

PROMPT = "The colour of the day is"
COLOURS = ["red", "green", "blue", "yellow"]


def teach(model, optimizer, tokens):
    """Train until the last token is by far the likeliest one to follow the others."""
    for _ in range(200):
        logits = model(tokens[:, :-1]).logits[:, -1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[:, -1])
        loss.backward()
        dist.all_reduce(worst := loss.detach().clone(), dist.ReduceOp.MAX)
        if worst > 0.5:
            optimizer.step()
        optimizer.zero_grad()
        if worst <= 0.5:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channel", help="a folder that the generators can see too")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--versions", type=int, default=4)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--linger", type=float, default=15, help="seconds to keep the last version on offer")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("closeranks")
    groups = cr.Grid(dp=dist.get_world_size()).groups(device_type=device.type)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    cr.shard(model, groups=groups)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr, betas=(0.0, 0.99))

    with cr.weights.Publisher(options.channel, groups=groups, dtype=torch.bfloat16) as publisher:
        for version in range(options.versions):
            colour = COLOURS[version % len(COLOURS)]
            teach(model, optimizer, tokenizer(f"{PROMPT} {colour}", return_tensors="pt").input_ids.to(device))
            publisher.publish(model.state_dict(), version=version)  # each rank its own shards
            if dist.get_rank() == 0:
                print(f"trainer: published version {version}, which was taught {colour!r}", flush=True)
        time.sleep(options.linger)  # the weights live in the publishers, not in the channel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
