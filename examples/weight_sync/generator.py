"""A generator that completes a prompt with each version that it gets. It is a job of its own.

python generator.py /tmp/policy
python generator.py /tmp/policy --background --tcp
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import closeranks as cr

PROMPT = "The colour of the day is"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channel")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--until", type=int, default=3, help="the version after which to stop")
    parser.add_argument("--background", action="store_true", help="go on generating while weights arrive")
    parser.add_argument("--tcp", action="store_true", help="act as if the trainer were on another host")
    parser.add_argument("--name", default="generator")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)

    @torch.no_grad()
    def complete():
        return tokenizer.decode(model(prompt).logits[0, -1].argmax()).strip()

    with cr.weights.Subscriber(options.channel, cast=True, tcp=options.tcp) as subscriber:
        while subscriber.version is None or subscriber.version < options.until:
            if options.background:
                prefetch = subscriber.prefetch(model.state_dict())
                while not prefetch.wait(0.5):
                    complete()  # with the weights that it has
                version = prefetch.apply()
            else:
                version = subscriber.update(model.state_dict())
            print(f"{options.name}: version {version}: {PROMPT} {complete()}", flush=True)


if __name__ == "__main__":
    main()
