"""Models with their optimizers and data. Only Fashion-MNIST is real; other data is random."""

import dataclasses
import itertools

import torch
from torch import nn

VOCABULARY = 30_000


@dataclasses.dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: nn.Module = dataclasses.field(default_factory=nn.CrossEntropyLoss)

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.loss(self.model(x).flatten(0, -2), y.flatten()).backward()
        self.optimizer.step()


def with_adam(model):
    return Job(model, torch.optim.Adam(model.parameters()))


def dense(*widths, activation=nn.ReLU):
    pairs = itertools.pairwise(widths)
    return [each for pair in pairs for each in (nn.Linear(*pair), activation())][:-1]


def mlp():
    return with_adam(nn.Sequential(nn.Flatten(), *dense(784, 1024, 20, 20, 20, 10)))


def cnn():
    def block(*channels):
        return nn.Conv2d(*channels, 3), nn.ReLU(), nn.MaxPool2d(2)

    return with_adam(
        nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), *dense(800, 64, 10))
    )


def deep():
    model = nn.Sequential(*dense(*[16] * 1000, 10, activation=nn.Tanh))
    # PyTorch's own start would leave subnormal gradients, whose slowness hides all else.
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return with_adam(model)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 256), nn.Embedding(128, 256)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 1024, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.norm, self.head = nn.LayerNorm(256), nn.Linear(256, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(128))
        mask = torch.ones(128, 128).triu(1).bool()
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def transformer():
    return with_adam(Transformer())


def text(examples, length=128, vocabulary=VOCABULARY):
    tokens = torch.randint(vocabulary, (examples, length + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def images(examples, side, classes=1000):
    return torch.randn(examples, 3, side, side), torch.arange(examples) % classes


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def resnet50(classes=1000):
    from transformers import ResNetConfig, ResNetForImageClassification

    model = Logits(ResNetForImageClassification(ResNetConfig(num_labels=classes)))
    return Job(model, torch.optim.SGD(model.parameters(), 1e-3, 0.9))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = Logits(GPT2LMHeadModel(GPT2Config(use_cache=False)))
    return Job(model, torch.optim.AdamW(model.parameters(), 1e-4))
