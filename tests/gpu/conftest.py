"""`pytest tests/gpu` runs these tests on a real GPU, or else on a simulated one.

The simulated one has to be there before torch is imported, and then changes PyTorch for the whole
process. So a run of all tests leaves this folder to tests/test_gpu.py, which starts another.
"""

import sys

import pytest

from tests.gpu import simulated

if simulated.is_possible():
    if "torch" in sys.modules:
        raise pytest.UsageError("Run tests/gpu by itself, as torch must not be imported before it.")
    simulated.load()

import torch

if not torch.cuda.is_available():
    pytest.exit("There is no GPU, and only the CPU build of PyTorch can simulate one.", 5)
pytest.register_assert_rewrite("tests.backends.torch.loops", "tests.gpu.promises")
torch.set_num_threads(1)
torch.backends.cudnn.deterministic = True
