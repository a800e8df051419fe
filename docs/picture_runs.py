"""Trains the runs that the manual's pictures show. Each training takes their folder."""

import itertools
import os

import torch
from sklearn.datasets import load_digits
from torch import nn

import tb_layerstats as ls
from demo import digits, instability
from docs.lessons import DOCS, follow


def fit(model, optimizer, log_dir, epochs):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    with ls.watch(model, log_dir, probe_size=128) as recorder:
        for _ in range(epochs):
            for batch in (300 + torch.randperm(len(x) - 300)).split(32):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                scores = model(x[:300])
                nn.functional.cross_entropy(scores, y[:300])
            recorder.end_epoch({"val_accuracy": (scores.argmax(1) == y[:300]).float().mean()})


def sweep(runs):
    for activation, rate in itertools.product((nn.ReLU, nn.Tanh), (1e-5, 1e-3, 1e-2, 1.0)):
        torch.manual_seed(0)
        hidden = nn.Linear(64, 48), activation(), nn.Linear(48, 32), activation()
        model = nn.Sequential(*hidden, nn.Linear(32, 10))
        name = f"{activation.__name__.lower()}-{rate:g}"
        fit(model, torch.optim.Adam(model.parameters(), rate), runs / name, epochs=6)


class Reader(nn.Module):
    """A transformer of 24 blocks over a digit's rows."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        block = {"dim_feedforward": 32, "dropout": 0, "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, **block) for _ in range(24))
        )
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(128, 10)

    def forward(self, pixels):
        return self.head(self.norm(self.blocks(self.embed(pixels.view(-1, 8, 8)))).flatten(1))


def blocks(runs):
    for name, scale in {"yesterday": 1, "today": 1e-3}.items():
        torch.manual_seed(0)
        model = Reader()
        model.blocks[13].linear2.weight.data *= scale
        fit(model, torch.optim.Adam(model.parameters(), 1e-3), runs / name, epochs=3)


def tutorial(runs, framework):
    os.chdir(runs.parent)
    follow(DOCS / "tutorials" / f"{framework}.md")


TRAININGS = {
    "keras": lambda runs: tutorial(runs, "keras"),
    "pytorch": lambda runs: tutorial(runs, "pytorch"),
    "demo": lambda runs: digits.main(["--logdir", str(runs)]),
    "sweep": sweep,
    "corrupt": lambda runs: instability.train(runs / "corrupt", 2e-3, True, 400),
    "blocks": blocks,
}
