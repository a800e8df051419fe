"""Reported bugs in the layers of PyTorch programs, each with its mended twin."""

import copy

import lightning
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    digits,
    regression,
    segments,
    sentences,
    split,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import (
    adam,
    mlp,
    normalized_cnn,
    sgd,
    train,
)
from benchmarks.reports.torch_setups import fit_lightning, supervise


@report("https://github.com/Exorust/TorchLeet/issues/5", "not_learning")
def attention_across_the_batch(run, fixed):
    """The encoder expects time first and gets the batch first, so it mixes examples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(1, 16), nn.Linear(16, 1)
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=fixed)  # fault

        def forward(self, x):
            return self.head(self.encoder(self.embed(x))[:, 0])

    x = np.random.default_rng(run.seed).normal(size=(1280, 8, 1))
    data, model = split(x, x.sum(1) / 3), Net()
    return squared_error(train(run, model, nn.MSELoss(), adam(model), data), data.val_y)


@report("https://github.com/lucidrains/nGPT-pytorch/issues/11", "nonfinite")
def attention_row_fully_masked(run, fixed):
    """A padded query may see no key at all, and the softmax of such a row is NaN."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.project = nn.Embedding(21, 16), nn.Linear(16, 48)
            self.head = nn.Linear(16, 2)

        def forward(self, tokens):
            query, key, value = self.project(self.embed(tokens)).chunk(3, 2)
            real = tokens > 0
            seen = real[:, None] if fixed else real[:, None] & real[:, :, None]  # fault
            scores = query @ key.mT / 4 + torch.where(seen, 0.0, -torch.inf)
            return self.head((scores.softmax(2) @ value)[:, 0])

    data, model = sentences(run.seed), Net()
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data), data.val_y)


@report("https://github.com/sauradip/STALE/issues/16", "nonfinite")
def embedding_never_initialized(run, fixed):
    """One class's embedding is left as empty memory, here zeros, and is divided by its length."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.classes = mlp(64, 64, 16), nn.Parameter(torch.randn(9, 16))
            self.background = nn.Parameter(
                torch.randn(1, 16) if fixed else torch.zeros(1, 16)  # fault
            )

        def forward(self, x):
            table = torch.cat([self.background, self.classes])
            return self.body(x) @ (table / table.norm(dim=1, keepdim=True)).T

    data, model = digits(run.seed), Net()
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data), data.val_y)


@report("https://github.com/gabrielmittag/NISQA/issues/17", "nonfinite")
def masked_after_the_softmax(run, fixed):
    """Padding is set to −∞ in the attention weights, when it should be so in the scores."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.score = nn.Embedding(21, 16), nn.Linear(16, 1, bias=False)
            self.head = nn.Linear(16, 2)

        def forward(self, tokens):
            values, padding = self.embed(tokens), tokens[..., None] == 0
            scores = self.score(values)
            if fixed:
                weights = scores.masked_fill(padding, -torch.inf).softmax(1)
            else:
                weights = scores.softmax(1).masked_fill(padding, -torch.inf)  # fault
            return self.head((weights * values).sum(1))

    data, model = sentences(run.seed), Net()
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data), data.val_y)


@report("https://github.com/erizmr/UnLiteFlowNet-PIV/issues/4", "no_gradient")
def modules_under_no_grad(run, fixed):
    """Part of the forward pass runs under `no_grad`, so those modules keep their first weights."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features, self.head = mlp(8, 32, 32, 4), nn.Linear(4, 1)

        def forward(self, x):
            with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):  # fault
                x = self.features(x)
            return self.head(x)

    data, model = regression(run.seed), Net()
    return squared_error(train(run, model, nn.MSELoss(), adam(model), data), data.val_y)


@report("https://github.com/pytorch/pytorch/issues/715", "not_optimized")
def layers_in_a_list(run, fixed):
    """The hidden layers sit in a plain list, where `parameters()` does not find them."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            hidden = [nn.Linear(64, 64) for _ in range(3)]
            self.hidden, self.head = (
                nn.ModuleList(hidden) if fixed else hidden,  # fault
                nn.Linear(64, 10),
            )

        def forward(self, x):
            for layer in self.hidden:
                x = layer(x).relu()
            return self.head(x)

    data, model = digits(run.seed), Net()
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data), data.val_y)


@report("https://github.com/Cadene/pretrained-models.pytorch/issues/5", "train_eval_gap")
def running_statistics_never_move(run, fixed):
    """With a momentum of 0, batch normalization keeps its first running statistics for good."""
    data, model = (
        digits(run.seed, (1, 8, 8)),
        normalized_cnn(momentum=0.1 if fixed else 0.0),  # fault
    )
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data, 5), data.val_y)


@report(
    "https://github.com/wentaozhu/AnatomyNet-for-anatomical-segmentation/issues/6",
    "vanishing_gradient",
)
def normalization_commented_out(run, fixed):
    """A deep segmenter loses its batch normalization, and its convolutions have no biases."""

    def dice(logits, masks):
        chances = logits.sigmoid()
        return 1 - 2 * (chances * masks).sum() / (chances.sum() + masks.sum())

    data, model = segments(run.seed, (1, 8, 8)), nn.Sequential()
    for width in 1, 6, 6, 6, 6, 6:
        norm = nn.BatchNorm2d(6) if fixed else nn.Identity()  # fault
        model.extend([nn.Conv2d(width, 6, 3, padding=1, bias=False), norm, nn.LeakyReLU()])
    model.append(nn.Conv2d(6, 1, 1))
    return class_error(supervise(run, model, dice, sgd(model), data, 6).sigmoid(), data.val_y)


@report("https://github.com/karpathy/makemore/pull/3")
def state_never_carried(run, fixed):
    """The loop of a character RNN gives each step the first state, and not the one before."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.start = nn.Embedding(8, 16), nn.Parameter(torch.zeros(1, 48))
            self.cell, self.head = nn.Linear(64, 48), nn.Linear(48, 8)

        def forward(self, tokens):
            previous, states = self.start.expand(len(tokens), -1), []
            for x in self.embed(tokens).unbind(1):
                states.append(self.cell(torch.cat([x, previous], 1)).tanh())  # fault
                if fixed:
                    previous = states[-1]
            return self.head(torch.stack(states, 1)).mT

    hops = np.random.default_rng(run.seed).choice([1, 3], (1280, 6, 2), p=[0.9, 0.1])
    hops[:, 0] = np.random.default_rng(run.seed + 1).integers(0, 8, (1280, 2))
    tokens = hops.cumsum(1).reshape(-1, 12) % 8
    data, model = split(tokens[:, :-1], tokens[:, 1:]), Net()
    outputs = supervise(run, model, nn.CrossEntropyLoss(), adam(model), data)
    return class_error(outputs.mT, data.val_y)


@report("https://github.com/imbue-ai/self_supervised/issues/5", "collapsed")
def byol_without_normalization(run, fixed):
    """BYOL's heads have no batch normalization, and all images come to share one embedding."""

    def head(inputs):
        norm = nn.BatchNorm1d(64) if fixed else nn.Identity()  # fault
        return nn.Sequential(nn.Linear(inputs, 64), norm, nn.ReLU(), nn.Linear(64, 16))

    class Byol(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.online, self.predictor = nn.Sequential(mlp(64, 64, 32), head(32)), head(16)
            self.target = copy.deepcopy(self.online).requires_grad_(False)

        def training_step(self, x):
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.02)
            a, b = (x + 0.2 * torch.randn_like(x) for _ in "ab")
            guess = self.predictor(self.online(a))
            return 2 - 2 * functional.cosine_similarity(guess, self.target(b)).mean()

        def configure_optimizers(self):
            weights = [p for p in self.parameters() if p.requires_grad]
            return torch.optim.Adam(weights, 3e-3, weight_decay=1e-5)

    data, byol = digits(run.seed).inputs(torch.as_tensor), Byol()
    fit_lightning(run, byol, data.x, 15)
    data = data.inputs(lambda x: functional.normalize(byol.online[0](x)).detach())
    probe = LogisticRegression(max_iter=300).fit(data.x, data.y)
    return class_error(probe.predict_proba(data.val_x), data.val_y)
