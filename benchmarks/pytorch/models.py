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


def tiny():
    return with_adam(nn.Sequential(*dense(64, 48, 10)))


def wide():
    """101 million parameters."""
    return with_adam(nn.Sequential(*dense(*[4096] * 7, 10)))


def deep(layers=1000):
    model = nn.Sequential(*dense(*[16] * layers, 10, activation=nn.Tanh))
    # PyTorch's own start would leave subnormal gradients, whose slowness hides all else.
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return with_adam(model)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear, self.gelu = nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()

    def forward(self, x):
        return x + 0.1 * self.gelu(self.linear(self.norm(x)))


def many_modules(modules=5000):
    return with_adam(nn.Sequential(*(Residual(16) for _ in range(modules // 4)), nn.Linear(16, 10)))


class Transformer(nn.Module):
    def __init__(self, vocabulary, blocks, width, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(blocks)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions(torch.arange(length))
        mask = torch.ones(length, length).triu(1).bool()
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def transformer(vocabulary=VOCABULARY, blocks=4, width=256, length=128):
    return with_adam(Transformer(vocabulary, blocks, width, length))


class OwnLoss(Job):
    """The model computes its loss, as those of Transformers do."""

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.model(input_ids=x, labels=x).loss.backward()
        self.optimizer.step()


def lora():
    """It downloads distilgpt2."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    adapters = [each for each in model.parameters() if each.requires_grad]
    return OwnLoss(model.train(), torch.optim.AdamW(adapters, 2e-4))


def features(examples, width, classes=10):
    """Each class has a mean of its own, so there is something to learn."""
    y = torch.arange(examples) % classes
    return torch.randn(examples, width) + 0.3 * torch.randn(classes, width)[y], y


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
