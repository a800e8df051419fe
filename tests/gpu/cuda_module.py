"""Supplies what the CPU build lacks on Python's side: most of `torch.cuda`, the transfers of
`DataParallel`, and the fused cells of recurrent layers."""

import contextlib
import types

import torch
from torch.nn.parallel import comm

_operators = torch.library.Library("aten", "IMPL")


def install(simulation):
    cuda, devices = torch.cuda, range(len(simulation.memory))

    def current_device():
        return simulation.exchange_device(-1)

    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return current_device() if index is None else index

    def memory(device):
        return simulation.memory[index_of(device)]

    def reset_peak(device=None):
        memory(device).peak = memory(device).in_use

    def free_and_total(device=None):
        return memory(device).limit - memory(device).in_use, memory(device).limit

    def properties(device=None):
        total = memory(device).limit
        return types.SimpleNamespace(
            name="Simulated", major=8, minor=0, total_memory=total, multi_processor_count=1
        )

    cuda._initialized = True
    cuda._exchange_device = cuda._maybe_exchange_device = simulation.exchange_device
    cuda.is_available, cuda.device_count = (lambda: True), (lambda: len(devices))
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_properties = properties
    torch._C._cuda_getDevice, cuda.random.device_count = current_device, cuda.device_count
    cuda.set_device = lambda device: simulation.exchange_device(index_of(device))
    cuda.synchronize = lambda device=None: simulation.wait()
    cuda.current_stream = torch.accelerator.current_stream
    cuda.Stream, cuda.Event = _of_the_device(torch.Stream), _of_the_device(torch.Event)
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.default_generators = tuple(_DefaultGenerator(simulation.counts) for _ in devices)

    # The allocator keeps no cache.
    cuda.empty_cache = lambda: None
    cuda.mem_get_info, cuda.reset_peak_memory_stats = free_and_total, reset_peak
    cuda.memory_allocated = cuda.memory_reserved = lambda device=None: memory(device).in_use
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda device=None: memory(device).peak

    torch._C._scatter, torch._C._gather = _scatter, _gather
    torch._C._broadcast_coalesced = _broadcast
    comm.nccl = types.SimpleNamespace(is_available=lambda tensors: False)
    _operators.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    _operators.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")


def _of_the_device(kind):
    class OfTheDevice(kind):
        def __new__(cls, *_, **__):
            return kind("cuda")

    return OfTheDevice


class _DefaultGenerator:
    """The devices draw on the CPU's generator."""

    def __init__(self, counts):
        self._counts = counts

    def __getattr__(self, name):
        self._counts.generators_set += name in ("set_state", "set_offset", "manual_seed", "seed")
        return getattr(torch.default_generator, name)


def _scatter(tensor, devices, sizes, dim, streams):
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [each.to(at, non_blocking=True) for each, at in zip(chunks, devices, strict=False)]


def _gather(tensors, dim, destination):
    return torch.cat(
        [each.to("cpu" if destination == -1 else destination) for each in tensors], dim
    )


def _broadcast(tensors, devices, buffer_size):
    return [[each.to(device) for each in tensors] for device in devices]


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    take, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    inputs, hidden = (
        _biased(inputs, input_bias).chunk(3, 1),
        _biased(hidden, hidden_bias).chunk(3, 1),
    )
    reset, keep = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    new = (inputs[2] + reset * hidden[2]).tanh()
    return new + keep * (state - new), new


def _biased(gates, bias):
    return gates if bias is None else gates + bias
