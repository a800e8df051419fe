"""Reported bugs in the loop of PyTorch programs, each with its mended twin."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from benchmarks.reports.catalog import report
from benchmarks.reports.data import digits, regression
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.torch_parts import (
    adam,
    batches,
    mlp,
    normalized_cnn,
    pretrained,
    sgd,
    train,
    update,
    validate,
    watch,
)
from benchmarks.reports.torch_setups import Diffusion


@report("https://github.com/wenet-e2e/wekws/pull/73", "stale_gradients")
def gradients_never_cleared(run, fixed):
    """Nothing clears the gradients, so each update uses the sum of all before it."""

    def step(loss, optimizer):
        if fixed:
            optimizer.zero_grad()
        loss.backward()  # fault
        optimizer.step()

    data, model = digits(run.seed), mlp(64, 64, 32, 10)
    outputs = train(run, model, nn.CrossEntropyLoss(), adam(model), data, update=step)
    return class_error(outputs, data.val_y)


@report("https://github.com/spro/practical-pytorch/issues/9", "not_optimized")
def model_made_twice(run, fixed):
    """The model is built again after the optimizer, which goes on updating the first one."""
    data, model = digits(run.seed), mlp(64, 64, 10)
    optimizer = sgd(model)
    if not fixed:
        model = mlp(64, 64, 10)  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), optimizer, data), data.val_y)


@report("https://github.com/microsoft/nni/issues/4521", "not_optimized")
def optimizer_from_before_pruning(run, fixed):
    """Pruning swaps layers for smaller ones, and the optimizer still holds the old weights."""
    data = digits(run.seed)
    model = nn.Sequential(*pretrained(data, 64), nn.Linear(64, 10))
    optimizer = adam(model)
    for index, (rows, columns) in {0: (24, 64), 2: (24, 24), 4: (10, 24)}.items():
        old, model[index] = model[index], nn.Linear(columns, rows)
        model[index].load_state_dict(
            {"weight": old.weight[:rows, :columns], "bias": old.bias[:rows]}
        )
    optimizer = adam(model) if fixed else optimizer  # fault
    return class_error(train(run, model, nn.CrossEntropyLoss(), optimizer, data), data.val_y)


@report("https://github.com/wkentaro/pytorch-fcn/issues/57", "eval_mode")
def left_in_eval_after_validation(run, fixed):
    """Validation within an epoch calls `eval()`, and the rest of the epoch trains in that mode."""
    data, model, criterion = digits(run.seed, (1, 8, 8)), normalized_cnn(), nn.CrossEntropyLoss()
    optimizer = sgd(model, 0.2)
    with watch(run, model, criterion):
        for _ in range(5):
            model.train()
            for index, (x, y) in enumerate(batches(data)):
                if index == 2:
                    validate(model, criterion, data)  # fault
                    if fixed:
                        model.train()
                update(criterion(model(x), y), optimizer)
    return class_error(validate(model, criterion, data), data.val_y)


@report("https://github.com/Lornatang/SRGAN-PyTorch/issues/1", "update_too_small")
def schedule_stepped_each_batch(run, fixed):
    """A schedule that counts epochs is stepped at every batch, which soon leaves no rate."""
    data, model = digits(run.seed).with_inputs_as_targets(), mlp(64, 64, 64)
    criterion, optimizer = nn.MSELoss(), adam(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.1)
    with watch(run, model, criterion):
        for _ in range(8):
            for x, y in batches(data):
                update(criterion(model(x), y), optimizer)
                if not fixed:
                    schedule.step()  # fault
            if fixed:
                schedule.step()
    return squared_error(validate(model, criterion, data), data.val_y)


@report("https://github.com/pytorch/pytorch/issues/3814", "not_optimized")
def only_the_schedule_steps(run, fixed):
    """The loop steps the scheduler in the belief that this steps the optimizer too."""
    data, model = digits(run.seed), mlp(64, 64, 10)
    optimizer = sgd(model, 0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

    def step(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        if fixed:
            optimizer.step()
        schedule.step()  # fault

    outputs = train(run, model, nn.CrossEntropyLoss(), optimizer, data, update=step)
    return class_error(outputs, data.val_y)


@report("https://github.com/Tony-Y/pytorch_warmup/issues/12", "not_optimized", "no_gradient")
def cleared_before_the_update(run, fixed):
    """The gradients are cleared between the backward pass and the update."""

    def step(loss, optimizer):
        loss.backward()
        optimizer.zero_grad()  # fault
        optimizer.step()

    data, model, criterion = digits(run.seed), mlp(64, 64, 10), nn.CrossEntropyLoss()
    outputs = train(run, model, criterion, adam(model), data, update=update if fixed else step)
    return class_error(outputs, data.val_y)


@report("https://github.com/autogluon/autogluon/pull/1159")
def worst_epoch_kept(run, fixed):
    """R² is minimized like a loss, so the weights of the worst epoch are restored at the end."""
    data, model, criterion = regression(run.seed), mlp(8, 32, 32, 1), nn.MSELoss()
    optimizer, epochs = adam(model, 1e-3), []
    with watch(run, model):
        for _ in range(10):
            model.train()
            for x, y in batches(data):
                update(criterion(model(x), y), optimizer)
            score = 1 - squared_error(validate(model, criterion, data), data.val_y)
            epochs.append((score, copy.deepcopy(model.state_dict())))
        model.load_state_dict(
            (max if fixed else min)(epochs, key=lambda epoch: epoch[0])[1]  # fault
        )
        return squared_error(validate(model, criterion, data), data.val_y)


@report("https://github.com/jsboige/CoursIA/pull/3358", "not_optimized")
def warm_up_never_ends(run, fixed):
    """A DQN's updates wait for a counter that only the updates advance."""
    model, memory, counter = mlp(2, 32, 32, 3), [], 0
    target, optimizer = copy.deepcopy(model), adam(model)
    positions, state = torch.tensor([-1.0, 0.0, 1.0]), torch.randn(2)
    with watch(run, model):
        for _ in range(600):
            with torch.no_grad():
                explore = torch.rand(()) < max(0.2, 1 - counter / 500)
                action = torch.randint(3, ()) if explore else model(state[None]).argmax()
            after = torch.randn(2)
            memory.append((state, action, positions[action] * (state[0] - state[1]), after))
            state, counter = after, counter + fixed
            if counter <= 200:
                continue
            picks = [memory[index] for index in torch.randint(len(memory), (32,)).tolist()]
            states, actions, rewards, later = map(torch.stack, zip(*picks, strict=True))
            values = rewards + 0.9 * target(later).detach().amax(1)
            chosen = model(states).gather(1, actions[:, None])[:, 0]
            update(functional.smooth_l1_loss(chosen, values), optimizer)
            counter += not fixed  # fault
            if counter % 50 == 0:
                target.load_state_dict(model.state_dict())
    states = torch.randn(1000, 2)
    moves = states[:, 0] - states[:, 1]
    return 1 - (positions[model(states).argmax(1)] * moves).mean() / moves.abs().mean()


@report("https://github.com/Janspiry/Palette-Image-to-Image-Diffusion-Models/issues/24")
def diffusion_stopped_early(run, fixed):
    """A colorizing diffusion model gets too few updates, and its samples keep their noise."""
    greys, model = 2 * torch.rand(2000, 1) - 1, Diffusion(1, 1000)
    colors = torch.sin(2 * greys)
    model.fit(run, colors, greys, 600 if fixed else 30)  # fault
    return squared_error(model.sample(greys[:128]), colors[:128].expand(-1, 64))


@report("https://github.com/snap-stanford/ogb/issues/359")
def link_predictor_left_in_training(run, fixed):
    """Testing puts the graph network in `eval()`, but not the link predictor with its dropout."""
    groups = torch.arange(300) % 2
    edges = (torch.rand(300, 300) < 0.03) & (groups[:, None] == groups) | torch.eye(300).bool()
    features = groups[:, None] - 0.5 + torch.randn(300, 8)
    neighbors = edges / edges.sum(1, keepdim=True)
    model = nn.Linear(8, 8)
    predictor = nn.Sequential(nn.Linear(8, 3), nn.ReLU(), nn.Dropout(0.5), nn.Linear(3, 1))
    both = nn.ModuleDict({"model": model, "predictor": predictor})
    optimizer, tests = adam(both, 0.01), torch.randint(300, (2, 1000))

    def predict(ends):
        nodes = neighbors @ model(features)
        linked = (groups[ends[0]] == groups[ends[1]]).float()
        return predictor(nodes[ends[0]] * nodes[ends[1]])[:, 0].sigmoid(), linked

    with watch(run, both):
        for _ in range(10):
            both.train()
            for ends in torch.randint(300, (25, 2, 128)):
                update(functional.binary_cross_entropy(*predict(ends)), optimizer)
            (both if fixed else model).eval()  # fault
            with torch.no_grad():
                error = class_error(*predict(tests))
    return error


@report("https://github.com/jsboige/CoursIA/pull/15256", "no_gradient")
def values_stored_as_numbers(run, fixed):
    """A rollout stores the critic's values as plain numbers, so their loss trains nothing."""
    model = nn.ModuleDict({"body": mlp(4, 64).append(nn.Tanh()), "actor": nn.Linear(64, 2)})
    model["critic"] = nn.Linear(64, 1)
    optimizer = adam(model)
    with watch(run, model):
        for _ in range(300):
            states = torch.randn(64, 4)
            hidden = model.body(states)
            policy, values = Categorical(logits=model.actor(hidden)), model.critic(hidden)[:, 0]
            actions = policy.sample()
            returns = (actions == (states[:, 0] > 0)) + states[:, 1]
            if not fixed:
                values = torch.tensor([value.item() for value in values])  # fault
            loss = -(policy.log_prob(actions) * (returns - values.detach())).mean()
            update(loss + 0.5 * functional.mse_loss(values, returns), optimizer)
    return squared_error(values.detach(), returns)
