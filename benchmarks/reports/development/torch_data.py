"""Reported bugs in the data of PyTorch programs, each with its mended twin."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.reports.catalog import report
from benchmarks.reports.data import digits, regression, segments
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import adam, mlp, normalized_cnn, sgd, train, update, watch
from benchmarks.reports.torch_setups import Diffusion, supervise


@report("https://github.com/JeasunLok/ResNet-pytorch/issues/1", "validation_shift")
def only_training_images_normalized(run, fixed):
    """The training images are standardized, and the validation images are not."""
    raw, model = digits(run.seed, (1, 8, 8)).inputs(lambda x: 0.35 + 0.3 * x), normalized_cnn()
    data = raw.inputs(lambda x: (x - raw.x.mean()) / raw.x.std())
    if not fixed:
        data = data._replace(val_x=raw.val_x)  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), adam(model), data, 5), data.val_y)


@report("https://github.com/milesial/Pytorch-UNet/issues/228", "bad_targets")
def class_masks_scaled_like_images(run, fixed):
    """The masks' class numbers are divided by 255 like the images, and so all round to zero."""
    truth = segments(run.seed, (1, 8, 8)).targets(lambda y: 2 * y[:, 0])
    data = truth.targets(lambda y: (y if fixed else y / 255).astype("int64"))  # fault
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
    outputs = train(run, model, nn.CrossEntropyLoss(), adam(model, 0.01), data, 6)
    return class_error(outputs.movedim(1, -1), truth.val_y)


@report("https://github.com/Deci-AI/super-gradients/issues/416", "data_order")
def loader_does_not_shuffle(run, fixed):
    """The images are stored class by class, and the loader serves them in that order."""
    data, model = digits(run.seed, (1, 8, 8)).sorted(), normalized_cnn()
    outputs = train(run, model, nn.CrossEntropyLoss(), sgd(model), data, 5, shuffle=fixed)  # fault
    return class_error(outputs, data.val_y)


@report("https://github.com/autogluon/autogluon/issues/1158", "target_scale")
def table_target_not_scaled(run, fixed):
    """A tabular network is given its regression target in raw units."""
    data = regression(run.seed).targets(lambda y: y if fixed else 900 + 300 * y)  # fault
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.BatchNorm1d(32), nn.Linear(32, 1))
    return squared_error(supervise(run, model, nn.MSELoss(), adam(model), data), data.val_y)


@report("https://github.com/IDEALLab/EngiOpt/pull/67")
def schedule_stops_short_of_noise(run, fixed):
    """250 steps of a schedule meant for 1000 leave signal in what sampling takes for pure noise."""
    conditions = torch.rand(2000, 1)
    levels = 0.5 + 0.1 * conditions + 0.22 * torch.randn(2000, 1)
    model = Diffusion(1, 1000 if fixed else 250)  # fault
    model.fit(run, levels, conditions, 700)
    made = model.sample(conditions[:256]).mean(1)
    return squared_error(made.sort().values, levels[:256, 0].sort().values)


@report("https://github.com/OPTML-Group/Unlearn-Saliency/issues/4")
def one_class_never_loaded(run, fixed):
    """The loader of a class-conditional diffusion model leaves out class 0."""
    levels, codes = torch.tensor([[-0.9], [0.0], [0.4], [0.8]]), torch.eye(4)
    labels, model = torch.randint(0 if fixed else 1, 4, (2000,)), Diffusion(4, 1000)  # fault
    model.fit(run, levels[labels], codes[labels], 500)
    wanted = torch.arange(128) % 4
    return squared_error(model.sample(codes[wanted]).mean(1), levels[wanted])


@report("https://github.com/ZhihanLee/DDPG_Learning/issues/2", "input_scale", "saturated_units")
def states_not_normalized(run, fixed):
    """DDPG gets its states in raw units, and the actor's tanh sticks at its bounds."""

    def observe(states):
        return states if fixed else 300 + 300 * states  # fault

    def best(states):
        return 0.8 * states[:, :2]

    actor, critic = mlp(3, 32, 2).append(nn.Tanh()), mlp(5, 64, 64, 1)
    first, second = adam(critic), adam(actor, 1e-3)
    with watch(run, {"actor": actor, "critic": critic}):
        for _ in range(500):
            states = 2 * torch.rand(64, 3) - 1
            seen = observe(states)
            actions = (actor(seen).detach() + 0.4 * torch.randn(64, 2)).clamp(-1, 1)
            rewards = -(actions - best(states)).square().sum(1, keepdim=True)
            update(functional.mse_loss(critic(torch.cat([seen, actions], 1)), rewards), first)
            update(-critic(torch.cat([seen, actor(seen)], 1)).mean(), second)
    return squared_error(actor(seen).detach(), best(states))
