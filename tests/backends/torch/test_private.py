"""Each private part of PyTorch that we use. A failure here names what an upgrade broke.

Those of sharding, the store and Lightning show only in test_ranks.py and test_trainers.py.
Those of the dispatcher, of storages and of hooks show in test_shadow.py.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tb_layerstats.backends.torch import private


def test_wrappers_and_buffers():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    compiled = torch.compile(norm, backend="eager")
    assert private.wrapped_by(compiled) is private.unwrapped(compiled) is norm
    assert private.hides_calls(compiled) and not private.is_replica(norm)
    assert private.is_replica(norm._replicate_for_data_parallel())
    assert "running_mean" in private.saved_buffers(norm).keys() - {"scratch"}
    assert "scratch" not in private.saved_buffers(norm)
    assert vars(norm)[private.BUFFERS]["scratch"] is norm.scratch
    assert "_modules" in private.MODULE_ATTRIBUTES
    assert private.has_forward(norm) and not private.has_forward(nn.ModuleList())


def test_the_backward_pass_and_versions():
    weight, seen = torch.ones(2, requires_grad=True), []

    def reached(_):
        seen.append(private.in_backward())
        private.after_backward(lambda: seen.append(weight.grad.tolist()))

    weight.register_hook(reached)
    (3 * weight).sum().backward()
    assert seen == [True, [3, 3]] and not private.in_backward()
    before = private.version_of(weight.grad)
    assert private.version_of(weight.grad.zero_()) == before + 1


def test_the_scaler():
    scaler, weight = torch.amp.GradScaler("cpu", 8), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert private.loss_scale(scaler) == 8 and id(optimizer) in private.optimizers_served(scaler)
    scaler.update()
    assert not private.optimizers_served(scaler)


def test_norms_are_taken_in_32_bits():
    assert private.norms([torch.full((4,), 6e4).half(), torch.ones(9).half()]).tolist() == [12e4, 3]


def test_what_a_loss_has_saved_is_read_only_while_that_is_free():
    scores, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 2])
    value = F.nll_loss(scores, labels)
    outputs, targets, ignored = private.saved_by_loss(value.grad_fn)
    assert (outputs.shape, targets.tolist(), ignored) == ((2, 3), [0, 2], -100)
    value.backward()
    assert private.saved_by_loss(value.grad_fn) is None
    again = checkpoint(lambda z: F.mse_loss(2 * z, z.detach()), scores, use_reentrant=False)
    assert private.saved_by_loss(again.grad_fn) is None


def test_operations_on_many_tensors():
    sources = [torch.full((2,), 6.0).half(), torch.full((1, 1), 8.0).half()]
    targets = [torch.empty(2), torch.empty(1, 1)]
    private.copy_each(targets, sources, torch.tensor(2.0))
    private.add_each(targets, targets)
    assert private.flattened(targets).tolist() == [6, 6, 8]
    assert private.flattened(targets[:1]).data_ptr() != targets[0].data_ptr()


def test_a_mode_can_be_kept_from_hearing():
    heard, value = [], torch.ones(1)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func.__name__)
            return func(*args)

    with Mode():
        with private.without_function_modes():
            value.sin()
        value.cos()
    assert heard == ["cos"]
