"""Gives the CPU build of PyTorch the two CUDA devices of device.cpp. Call `load` before torch is
imported. They show nothing of speed, cuDNN or NCCL, and have no sparse tensors."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import subprocess
import sys
import traceback
from pathlib import Path

DEVICES = 2
SOURCE = Path(__file__).with_name("device.cpp")


class Counts(ctypes.Structure):
    """What has happened since the process began, on any thread."""

    _fields_ = (
        ("waits", ctypes.c_int64),  # The host has waited for a device.
        ("bytes_to_host", ctypes.c_int64),
        ("asserts", ctypes.c_int64),  # A kernel has met a bad index, or the like.
        ("collectives", ctypes.c_int64),
        ("sorting_scatters", ctypes.c_int64),  # In deterministic mode a scatter sorts, slowly.
        ("generators_set", ctypes.c_int64),  # That reseeds the dropout of cuDNN's recurrent layers.
    )


class DeviceMemory(ctypes.Structure):
    """In bytes. An allocation beyond `limit` raises `torch.OutOfMemoryError`."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("in_use", "peak", "limit"))


class Simulation:
    def __init__(self, path):
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.counts = Counts.in_dll(library, "counts")
        self.memory = (DeviceMemory * DEVICES).in_dll(library, "memory")
        self.catch_up, self.wait = library.catch_up, library.wait_for_device
        self.exchange_device = library.exchange_device
        self.waited_in = []
        """For each wait, the innermost line of this package that was running, if any."""
        self._on_wait = ctypes.CFUNCTYPE(None)(self._note_wait)
        address = ctypes.cast(self._on_wait, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "on_wait").value = address

    def _note_wait(self):
        frames = traceback.walk_stack(inspect.currentframe())
        lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
        self.waited_in.append(next((each for each in lines if "/tb_layerstats/" in each), ""))


simulation = None
"""It stays None where the tests run on a real GPU."""


def is_possible():
    """A build for CUDA has the device already, whether or not there is a GPU."""
    return not (_torch_folder() / "lib" / "libtorch_cuda.so").exists()


def load():
    global simulation
    simulation = Simulation(_built())
    from tests.gpu import cuda_module

    cuda_module.install(simulation)
    sys.modules["bitsandbytes"] = None  # peft would import it, and it would load real kernels.


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _built():
    """Compiles the source, unless the cache has it for this installation of PyTorch."""
    torch, cache = _torch_folder(), Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"))
    key = f"{torch} {importlib.metadata.version('torch')} {SOURCE.read_text()}"
    path = cache / "tb-layerstats" / f"device-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", SOURCE, "-o", partial]
        command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
        partial.replace(path)
    return path
