"""Elastic DDP without the launcher: a controller drops a laggard, and takes a new worker in.

    python examples/reconfigure.py

The controller only passes handles around. Here it uses pipes; yours might use a database or an RPC.
"""

import multiprocessing
import os
import time
from statistics import mean, median

STEPS, SLOW_FROM, JOIN_AT = 10, 2, 7


def worker(name, controller):
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    import closeranks as cr

    # Every worker starts as a job of its own, and gets its peers later.
    dist.init_process_group("closeranks", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    # Without find_unused_parameters, DDP lays its buckets out again at a time that a newcomer cannot know.
    model = DistributedDataParallel(torch.nn.Linear(4, 1), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    own_gradients = []
    model.module.bias.register_hook(lambda gradient: own_gradients.append(gradient.item()))
    controller.send(group.get_reconfigure_handle())

    while (order := controller.recv()) is not None:
        step, handles = order
        if handles:
            group.reconfigure(cr.ReconfigureOptions(uuid=step, handles=handles)).wait()
            for parameter in model.parameters():  # An optimizer with state would need that sent too.
                dist.broadcast(parameter.data, src=0)
        started = time.monotonic()
        time.sleep(0.5 if name == "b" and step >= SLOW_FROM else 0.05)
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * 1000 + ord(name)))
        loss = (model(inputs) - inputs.sum(1, keepdim=True) - 1).square().mean()
        seconds = time.monotonic() - started
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        controller.send((seconds, own_gradients.pop(), model.module.bias.grad.item()))


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    pipes, handles, processes, strikes = {}, {}, [], {}

    def start(name):
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=worker, args=(name, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        handles[name] = pipes[name].recv()

    for name in "abc":
        start(name)
    configured = []
    for step in range(STEPS):
        if step == JOIN_AT:
            start("d")
        members = list(pipes)
        for pipe in pipes.values():
            pipe.send((step, [handles[name] for name in members] if members != configured else None))
        configured = members
        seconds, own, averaged = zip(*(pipe.recv() for pipe in pipes.values()), strict=True)
        assert all(abs(each - mean(own)) < 1e-5 for each in averaged), (own, averaged)
        print(f"step {step}: workers {''.join(members)}, gradient {averaged[0]:+.4f}, the mean of their own")
        for name, took in zip(members, seconds, strict=True):
            strikes[name] = strikes.get(name, 0) + 1 if took > 3 * median(seconds) else 0
            if strikes[name] == 3:
                print(f"worker {name} lags, and is dropped")
                pipes.pop(name).send(None)
    for pipe in pipes.values():
        pipe.send(None)
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
