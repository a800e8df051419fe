"""Each private part of PyTorch that we use. A failure here names what an upgrade broke.

Those of sharding, the store and Lightning show only in test_ranks.py and test_trainers.py.
Those of the dispatcher, of storages and of hooks show in test_shadow.py.
Those of wrapped and packed tensors, and of Accelerate, show in test_quantised.py.
Those of a loader's iterator show in test_lines.py.
Those of `DataParallel` show in tests/gpu/test_devices.py.
Those that find a model without an edit show in tests/attach/test_torch.py.
"""

import torch
from torch import nn

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.loss_functions import OPERATORS, as_module_call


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
    assert private.own_parameters(norm) == dict(norm.named_parameters())
    assert private.own_buffers(norm) == dict(norm.named_buffers())
    before = private.outline([norm])
    assert private.outline([norm]) == before
    norm.add_module("inner", nn.ReLU())
    assert private.outline([norm]) != before
    assert "_modules" in private.MODULE_ATTRIBUTES
    assert private.has_forward(norm) and not private.has_forward(nn.ModuleList())


def test_clipping_goes_through_one_function(monkeypatch):
    calls, weight = [], torch.ones(1, requires_grad=True)
    monkeypatch.setattr(*private.CLIPPING, lambda *arguments: calls.append(arguments))
    nn.utils.clip_grad_norm_([weight], 1)
    assert len(calls) == 1


def test_our_dispatch_modes_are_called_directly():
    def dispatch(self, func, types, args=(), kwargs=None):
        return func(*args)

    mode = type("Mode", (private.DispatchMode,), {"__torch_dispatch__": dispatch})
    assert mode.__torch_dispatch__ is dispatch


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
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert private.versions_of([weight.grad, uncounted]) == [before + 1, 0]
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not (2 * weight).requires_grad


def test_the_scaler():
    scaler, weight = torch.amp.GradScaler("cpu", 8), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert private.loss_scale(scaler) == 8


def test_norms_are_taken_in_32_bits():
    assert private.norms([torch.full((4,), 6e4).half(), torch.ones(9).half()]).tolist() == [12e4, 3]


def test_loss_functions_look_their_operators_up_at_each_call(monkeypatch):
    scores, heard = torch.full((2, 3), 0.5), []
    for name in OPERATORS:
        owner = private.owner_of_loss(name)
        monkeypatch.setattr(owner, name, lambda *args, name=name: heard.append((name, args)))
    for name, (kind, _) in OPERATORS.items():
        kind(reduction="sum")(scores, scores)
        loss, _ = as_module_call(*heard[-1])
        assert (heard[-1][0], type(loss), loss.reduction) == (name, kind, "sum")


def test_transforms_and_the_tables_of_a_hook():
    seen, module = [], nn.Identity()
    torch.vmap(lambda x: seen.append(private.in_trace()) or x)(torch.ones(1))
    assert seen == [True] and not private.in_trace()
    torch.jit.trace(
        lambda x: seen.append(private.in_trace()) or x, torch.ones(1), check_trace=False
    )
    assert seen == [True, True]
    handle = module.register_forward_hook(print, with_kwargs=True)
    assert sum(handle.id in table for table in private.tables_of(handle)) == 2


def test_operations_on_many_tensors():
    sources = [torch.full((2,), 6.0).half(), torch.full((1, 1), 8.0).half()]
    targets = [torch.empty(2), torch.empty(1, 1)]
    private.copy_each(targets, sources, torch.tensor(2.0))
    private.add_each(targets, targets)
    assert private.flattened(targets).tolist() == [6, 6, 8]
    parts = private.unflattened(torch.arange(3), targets)
    assert [part.tolist() for part in parts] == [[0, 1], [[2]]]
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
