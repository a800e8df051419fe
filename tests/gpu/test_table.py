"""The three promises on a GPU, for each kind of model, loop and precision."""

import pytest

from tests.backends.torch.test_loops import LOOPS
from tests.backends.torch.test_models import CASES
from tests.gpu.promises import assert_promises
from tests.gpu.simulated import simulation

PROGRAMS = LOOPS | CASES
QUICK = {"accumulation", "evaluation", "bfloat16 weights", "float16", "skipped steps"}
QUICK |= {"packed input", "lazy", "checkpointing", "tied"}
MARKS = {
    "sparse": pytest.mark.skipif(bool(simulation), reason="the device has no sparse tensors"),
    "skipped fused steps": pytest.mark.xfail(reason="a window waits for the scaler's verdict"),
}


def marked(name):
    marks = [MARKS[name]] if name in MARKS else []
    return pytest.param(name, marks=marks + [pytest.mark.long] * (name not in QUICK))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", [*map(marked, PROGRAMS)])
def test_the_promises_hold(name, tmp_path):
    program = PROGRAMS[name]
    # Autocast keeps other operations in float32 on a GPU than on a CPU.
    assert_promises(program, tmp_path, rel=0.05 if getattr(program, "autocast", None) else 2e-3)
