"""Between its loops it makes folders, opens TensorBoard writers, and keeps only the newest weights."""

import os

import saboteur
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import closeranks as cr

job = cr.init()
torch.manual_seed(0)
model = cr.replicate(nn.Linear(4, 1), groups=job.groups)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
out = saboteur.FOLDER / f"out{job.rank}"
boards = saboteur.FOLDER / f"boards{job.rank}"
out.mkdir()
writer = SummaryWriter(boards / "first")
for epoch in range(4):
    for step in job.steps(2):
        with step:
            saboteur.reach(f"epoch {epoch}")
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    if epoch == 0:
        writer.close()
        writer = SummaryWriter(boards / f"later-{os.getpid()}")
    writer.add_scalar("bias", model.module.bias.item(), epoch)
    writer.flush()
    (out / f"epoch{epoch}").mkdir()
    with (out / f"epoch{epoch}" / "done.txt").open("x") as file:
        file.write("done")
    torch.save(model.state_dict(), out / f"weights{epoch}.pt")
    torch.save(model.state_dict(), out / f"bias{model.module.bias.item():.2f}.pt")
    (out / "latest").unlink(missing_ok=True)
    (out / "latest").symlink_to(f"weights{epoch}.pt")
    if epoch:
        (out / f"weights{epoch - 1}.pt").unlink()
writer.close()
