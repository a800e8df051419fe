"""Reported bugs in the loss of PyTorch programs, each with its mended twin."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    column,
    digits,
    regression,
    split,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import (
    Variational,
    adam,
    mlp,
    sgd,
    train,
    update,
    watch,
)
from benchmarks.reports.torch_setups import supervise


@report("https://github.com/NaJaeMin92/pytorch-DANN/issues/7", "output_mismatch")
def softmax_into_cross_entropy(run, fixed):
    """The classifier ends in a softmax, and the loss applies another."""
    data, model = digits(run.seed), mlp(64, 64, 32, 10)
    if not fixed:
        model.append(nn.Softmax(1))  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), sgd(model), data), data.val_y)


@report("https://github.com/mpariente/pytorch_stoi/issues/7", "nonfinite")
def root_of_a_silent_band(run, fixed):
    """The loss takes the root of a band's energy, which has no finite slope when that is zero."""

    def envelopes(spectra):
        return (
            spectra.unflatten(1, (16, 4)).square().sum(2) + (1e-8 if fixed else 0)  # fault
        ).sqrt()

    def criterion(gains, spectra):
        return functional.mse_loss(envelopes(gains * spectra), envelopes(spectra**2))

    data = digits(run.seed).with_inputs_as_targets()
    model = mlp(64, 64, 64).append(nn.Sigmoid())
    spectra = torch.as_tensor(data.val_x)
    gains = train(run, model, criterion, adam(model), data)
    return squared_error(envelopes(gains * spectra), envelopes(spectra**2))


@report("https://github.com/yudi-mars/daisyRec/pull/15", "output_mismatch")
def sigmoid_into_logit_loss(run, fixed):
    """The model ends in a sigmoid, and the loss applies another."""
    data, model = digits(run.seed).targets(lambda y: column(y % 5 == 3)), mlp(64, 64, 32, 1)
    if not fixed:
        model.append(nn.Sigmoid())  # fault
    outputs = train(run, model, nn.BCEWithLogitsLoss(), adam(model), data)
    return class_error(outputs.sigmoid() if fixed else outputs, data.val_y)


@report("https://github.com/pytorch/pytorch/pull/12703", "output_mismatch")
def raw_scores_into_nll(run, fixed):
    """`NLLLoss` gets raw scores in place of log-probabilities, so the loss falls without end."""
    data = digits(run.seed, (1, 8, 8))
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))  # fault
    if fixed:
        model.append(nn.LogSoftmax(1))
    return class_error(train(run, model, nn.NLLLoss(), adam(model), data, 6), data.val_y)


@report("https://github.com/fxia22/pointnet.pytorch/issues/27", "output_mismatch")
def softmax_over_the_batch(run, fixed):
    """The log-softmax runs over the examples of a batch, and not over the classes."""
    data = digits(run.seed).targets(lambda y: (y == 9).astype("int64"))
    model = mlp(64, 64, 2).append(nn.LogSoftmax(1 if fixed else 0))  # fault
    train(run, model, nn.NLLLoss(), adam(model), data)
    # The harm is small in a large batch, and complete for an example that comes alone.
    outputs = torch.cat([model(x) for x in torch.as_tensor(data.val_x).split(1)])
    return class_error(outputs.detach(), data.val_y)


@report("https://github.com/zdebruine/MMVAE/pull/19", "collapsed")
def divergence_outweighs_reconstruction(run, fixed):
    """A VAE averages its reconstruction error but sums its divergence, so the code goes unused."""

    def criterion(outputs, x):
        squares, divergence = (outputs[0] - x) ** 2, outputs[1]
        if fixed:
            return squares.sum(1).mean() + divergence.mean() / 8
        return squares.mean() + divergence.sum()  # fault

    data, model = digits(run.seed).with_inputs_as_targets(), Variational()
    return squared_error(train(run, model, criterion, adam(model), data, 10)[0], data.val_y)


@report("https://github.com/sktime/sktime/pull/10932", "shape_mismatch")
def column_against_flat_targets(run, fixed):
    """Outputs of shape (n, 1) meet targets of shape (n,), so the loss compares all pairs."""
    data, model = regression(run.seed).targets(np.ravel), mlp(8, 32, 32, 1)  # fault
    if fixed:
        model.append(nn.Flatten(0))
    return squared_error(train(run, model, nn.MSELoss(), adam(model), data), data.val_y)


@report("https://github.com/kornia/kornia/issues/918", "nonfinite")
def focal_power_of_zero(run, fixed):
    """A focal loss raises 1 − p to the power 0.5, whose slope is infinite once p rounds to 1."""

    def criterion(logits, y):
        right = torch.where(y == 1, logits.sigmoid(), 1 - logits.sigmoid())
        return -((1 - right + (1e-8 if fixed else 0)) ** 0.5 * (right + 1e-8).log()).mean()  # fault

    data = digits(run.seed).inputs(lambda x: 4 * x).targets(lambda y: column(y % 2))
    model = mlp(64, 64, 64, 64, 1)
    return class_error(train(run, model, criterion, adam(model, 0.01), data).sigmoid(), data.val_y)


@report("https://github.com/pytorch/examples/pull/117", "output_mismatch", "dead_units")
def relu_on_the_logits(run, fixed):
    """A ReLU comes before the softmax, so a class whose score turns negative is lost."""
    data, model = digits(run.seed), mlp(64, 64, 32, 10)
    model.extend([nn.Identity() if fixed else nn.ReLU(), nn.LogSoftmax(1)])  # fault
    return class_error(train(run, model, nn.NLLLoss(), sgd(model), data), data.val_y)


@report("https://github.com/jvmncs/safe-grid-agents/pull/47", "shape_mismatch")
def advantages_of_all_pairs(run, fixed):
    """PPO's actions and returns are columns, so each meets every state of the batch."""
    model, cells = mlp(8, 32, 5), torch.eye(8)
    optimizer, exits = adam(model), torch.arange(8) % 4
    with watch(run, model):
        for _ in range(60):
            where = torch.randint(8, (64,))
            with torch.no_grad():
                old = Categorical(logits=model(cells[where])[:, :4])
                actions = old.sample()
            returns = (actions == exits[where]).float()
            if not fixed:
                actions, returns = actions[:, None], returns[:, None]  # fault
            for _ in range(4):
                outputs = model(cells[where])
                policy, values = Categorical(logits=outputs[:, :4]), outputs[:, 4]
                gains = returns - values.detach()
                ratio = (policy.log_prob(actions) - old.log_prob(actions)).exp()
                loss = -torch.min(gains * ratio, gains * ratio.clamp(0.8, 1.2)).mean()
                loss += functional.mse_loss(values, returns.squeeze())
                update(loss - 0.01 * policy.entropy().mean(), optimizer)
    return class_error(model(cells).detach()[:, :4], exits)


@report(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/173",
    "no_gradient",
    "nonfinite",
)
def circle_loss_underflows(run, fixed):
    """A log-sum-exp subtracts the maximum before it masks, and at γ = 256 the loss comes to 0."""

    def log_sum_exp(x, keep):
        if fixed:
            return x.masked_fill(~keep, -1e9).logsumexp(1)
        top = x.amax(1)  # fault
        total = ((x - top[:, None]).exp() * keep).sum(1)
        return torch.where(total == 0, (-top).exp(), total).log() + top

    def criterion(codes, y):
        cosines = functional.normalize(codes) @ functional.normalize(codes).T
        unlike = y[:, None] != y
        alike = ~unlike & ~torch.eye(len(y)).bool()
        pull = (1.25 - cosines.detach()).relu() * (0.75 - cosines)
        push = (cosines.detach() + 0.25).relu() * (cosines - 0.25)
        logits = 256 * (alike * pull + unlike * push)
        losses = functional.softplus(log_sum_exp(logits, alike) + log_sum_exp(logits, unlike))
        return losses[alike.any(1)].mean()

    data, model = digits(run.seed), mlp(64, 64, 16)
    codes = functional.normalize(supervise(run, model, criterion, adam(model), data))
    known = functional.normalize(model(torch.as_tensor(data.x)).detach())
    centers = torch.stack([known[data.y == label].mean(0) for label in range(10)])
    return class_error(-torch.cdist(codes, centers), data.val_y)


@report("https://github.com/MIC-DKFZ/nnUNet/issues/1395")
def dice_alone(run, fixed):
    """A segmenter of small lesions is trained on the Dice loss, without cross-entropy beside it."""

    def criterion(logits, masks):
        chances = logits.softmax(1)[:, 1]
        dice = 2 * (chances * masks).sum() / (chances.sum() + masks.sum())
        return functional.cross_entropy(logits, masks) - dice if fixed else -dice  # fault

    rng = np.random.default_rng(run.seed)
    masks = rng.random((1280, 8, 8)) < 0.003
    images = 4 * masks + rng.normal(0, 0.5, masks.shape)
    data, model = split(images[:, None], masks.astype("int64")), nn.Sequential()
    for width in 1, 8:
        convolution = nn.Conv2d(width, 8, 3, padding=1)
        model.extend([convolution, nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU()])
    model.append(nn.Conv2d(8, 2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.99, nesterov=True)
    return class_error(supervise(run, model, criterion, optimizer, data).movedim(1, -1), data.val_y)
