"""Reported bugs in the optimizer of PyTorch programs, each with its mended twin."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.reports.catalog import report
from benchmarks.reports.data import digits, segments, sentences, several_labels
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import (
    adam,
    batches,
    mlp,
    pretrained,
    sgd,
    train,
    update,
    watch,
)
from benchmarks.reports.torch_setups import supervise


@report("https://github.com/karpathy/nanoGPT/issues/136", "update_too_large")
def language_model_blows_up(run, fixed):
    """The learning rate is so high that a language model's loss ends as NaN."""
    data = sentences(run.seed).inputs(lambda x: x[:, :3])
    data = data._replace(y=data.x[:, -1] % 7, val_y=data.val_x[:, -1] % 7)
    model = nn.Sequential(nn.Embedding(21, 16), nn.Flatten(), mlp(48, 64, 64, 7))
    optimizer = sgd(model, 0.02 if fixed else 1.0)  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), optimizer, data), data.val_y)


@report("https://github.com/ThilinaRajapakse/simpletransformers/issues/234", "update_too_small")
def new_head_at_the_rate_of_the_body(run, fixed):
    """A rate that suits the pretrained body is far too low for the new multi-label head."""
    data, body, head = several_labels(run.seed), pretrained(digits(run.seed)), nn.Linear(128, 4)
    groups = [{"params": body.parameters()}, {"params": head.parameters()}]
    groups[1]["lr"] = 1e-3 if fixed else 1e-5  # fault
    model, optimizer = nn.Sequential(body, head), torch.optim.AdamW(groups, 1e-5)
    outputs = train(run, model, nn.BCEWithLogitsLoss(), optimizer, data)
    return class_error(outputs.sigmoid(), data.val_y)


@report("https://github.com/pytorch/pytorch/issues/8860", "precision_loss", "nonfinite")
def adam_in_half_precision(run, fixed):
    """Adam's default ε rounds to zero in float16, and the update divides by it."""
    data = digits(run.seed).inputs(lambda x: x.astype("float16"))
    model = mlp(64, 32, 10).half()
    optimizer = adam(model, 1e-3, eps=1e-4 if fixed else 1e-8)  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), optimizer, data), data.val_y)


@report("https://github.com/NVIDIA-NeMo/Automodel/pull/3444", "precision_loss")
def updates_rounded_away(run, fixed):
    """The weights are kept in bfloat16, where most small updates round to nothing."""
    data, model = digits(run.seed), mlp(64, 64, 10)
    if not fixed:
        model.bfloat16()  # fault
        data = data.inputs(lambda x: torch.as_tensor(x).bfloat16())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    outputs = train(run, model, nn.CrossEntropyLoss(), optimizer, data, 20)
    return class_error(outputs.float(), data.val_y)


@report("https://github.com/tinghuiz/SfMLearner/issues/34", "collapsed")
def weight_decay_wins(run, fixed):
    """A weight decay of 0.05, taken from code that never applied it, pulls all weights to zero."""
    data, model = digits(run.seed).with_inputs_as_targets(), mlp(64, 64, 32, 64)
    optimizer = adam(model, weight_decay=0 if fixed else 0.05)  # fault
    return squared_error(train(run, model, nn.L1Loss(), optimizer, data), data.val_y)


@report("https://github.com/huggingface/transformers/issues/735", "update_too_large")
def encoder_gives_one_answer(run, fixed):
    """At too high a rate, a transformer encoder comes to give every input the same output."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(21, 32), nn.Linear(32, 2)
            blocks = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in "abc"]
            self.encoder = nn.Sequential(*blocks)

        def forward(self, x):
            return self.head(self.encoder(self.embed(x))[:, 0])

    data, model = sentences(run.seed, 6), Net()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4 if fixed else 0.1)  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), optimizer, data, 6), data.val_y)


@report("https://github.com/juntang-zhuang/LadderNet/issues/1", "update_too_large")
def segmenter_at_the_wrong_rate(run, fixed):
    """A segmenter is published with a far higher rate than its author used."""
    data, model = segments(run.seed, (1, 8, 8)).targets(lambda y: y[:, 0].astype("int64")), []
    for width in 1, 8, 8:
        model += [nn.Conv2d(width, 8, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*model, nn.Conv2d(8, 2, 1))
    optimizer = adam(model, 1e-3 if fixed else 0.3)  # fault
    outputs = supervise(run, model, nn.CrossEntropyLoss(), optimizer, data)
    return class_error(outputs.movedim(1, -1), data.val_y)


@report("https://github.com/DmitryUlyanov/AGE/issues/2", "update_too_small")
def adversarial_autoencoder_too_slow(run, fixed):
    """An adversarial encoder and generator need ten times their rate to reconstruct anything."""

    def divergence(codes):
        variance = 16 * codes.var(0)
        return (variance + 16 * codes.mean(0) ** 2 - variance.log() - 1).mean() / 2

    def encode(x):
        return functional.normalize(encoder(x))

    data, encoder = digits(run.seed), mlp(64, 64, 16)
    generator = mlp(16, 128, 64).append(nn.Sigmoid())
    first, second = (adam(m, 3e-3 if fixed else 3e-4) for m in (encoder, generator))  # fault
    with watch(run, {"encoder": encoder, "generator": generator}):
        for _ in range(7):
            for x, _ in batches(data):
                z, codes = functional.normalize(torch.randn(32, 16)), encode(x)
                game = divergence(codes) - divergence(encode(generator(z).detach()))
                update(game + 300 * functional.mse_loss(generator(codes), x), first)
                error = functional.mse_loss(generator(codes.detach()), x)
                update(divergence(encode(generator(z))) + 300 * error, second)
    return squared_error(generator(encode(torch.as_tensor(data.val_x))).detach(), data.val_x)


@report("https://github.com/sirius-ai/LPRNet_Pytorch/issues/76", "update_too_large")
def plate_reader_at_a_high_rate(run, fixed):
    """A convolutional reader of number plates starts at too high a rate, and reads none."""

    def criterion(logits, y):
        lengths = [torch.full((len(y),), n) for n in (logits.shape[2], 2)]
        return functional.ctc_loss(logits.permute(2, 0, 1).log_softmax(2), y, *lengths, blank=10)

    data = digits(run.seed, (8, 8)).inputs(lambda x: np.dstack([x, np.roll(x, 1, 0)]))
    data = data.targets(lambda y: np.stack([y, np.roll(y, 1)], 1))
    body = nn.Conv1d(8, 48, 8, 4), nn.ReLU(), nn.Conv1d(48, 48, 3, padding=1), nn.ReLU()
    model = nn.Sequential(*body, nn.Conv1d(48, 11, 1))
    optimizer = torch.optim.RMSprop(
        model.parameters(),
        1e-3 if fixed else 0.1,
        0.9,
        momentum=0.5,  # fault
    )
    paths = supervise(run, model, criterion, optimizer, data, 10).argmax(1)
    read = [[c for c in path.unique_consecutive().tolist() if c != 10] for path in paths]
    return np.mean([a != b for a, b in zip(read, data.val_y.tolist(), strict=True)])
