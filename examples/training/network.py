"""A small network, from CSV files whose first column is the class.

It runs alone or under torchrun, and goes on from its last checkpoint if there is one.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=0.05)
args = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

files = sorted(Path(os.environ["SM_CHANNEL_TRAIN"]).glob("*.csv"))
table = torch.tensor(np.vstack([np.loadtxt(file, "float32", delimiter=",") for file in files]))
features, classes = table[rank::ranks, 1:], table[rank::ranks, 0].long()

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(network.parameters(), args.learning_rate)
checkpoint, done = Path(os.environ.get("SM_CHECKPOINT_DIR", "/opt/ml/checkpoints"), "last.pt"), 0
if checkpoint.exists():
    done, weights, moments = torch.load(checkpoint)
    network.load_state_dict(weights)
    optimizer.load_state_dict(moments)

shared = network
if ranks > 1:
    distributed.init_process_group("gloo")
    shared = nn.parallel.DistributedDataParallel(network)
for epoch in range(done + 1, args.epochs + 1):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(shared(features), classes)
    loss.backward()
    optimizer.step()
    if rank == 0 and epoch % 10 == 0:
        print(f"epoch {epoch} loss: {loss.item():.4f}")
        if checkpoint.parent.is_dir():
            draft = checkpoint.with_suffix(".draft")
            torch.save((epoch, network.state_dict(), optimizer.state_dict()), draft)
            draft.replace(checkpoint)

if rank == 0:
    rows = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(network.eval(), (features[:2].clone(),), dynamic_shapes=rows)
    torch.export.save(program, Path(os.environ["SM_MODEL_DIR"], "model.pt2"))
if ranks > 1:
    distributed.barrier()
    distributed.destroy_process_group()
