"""The stored summary of the data holds no exact value that only a few examples have."""

import numpy as np
import pytest

from tb_layerstats.task.data import DataSample, values_of
from tb_layerstats.task.summary import Task, decoded


def stream(y, epochs=1):
    sample, x = DataSample(np.copy, np.asarray), np.arange(len(y), dtype="f4")[:, None]
    for start in [*range(0, len(y), 16)] * epochs:
        sample.add_inputs([x[start : start + 16]])
        sample.add_targets(y[start : start + 16])
    return sample.summary()


@pytest.mark.parametrize("others", [(94110, 10027, 60614), (0,), (99999,)])
@pytest.mark.parametrize("epochs", [1, 16])
def test_one_examples_target_is_not_stored(others, epochs):
    y = np.resize(np.array(others, "f4"), 64)
    y[5] = 31337
    text = Task(stream(y, epochs)).encoded()
    assert "31337" not in text
    assert decoded(text).training.classes["rare 1"] == pytest.approx(1 / 64, abs=1e-4)


def test_a_rare_label_has_one_name_in_both_streams():
    training, validation = np.zeros((2, 64))
    training[:2], validation[:8] = (7, 8), (7, 9, 8, 8, 8, 8, 8, 8)
    task = decoded(Task(stream(training), stream(validation)).encoded())
    assert len(task.validation.classes.keys() - task.training.classes.keys()) == 1
    assert {name for name in task.validation.classes if name.isdigit()} == {"0", "8"}


@pytest.mark.parametrize(
    ("high", "examples", "stored"),
    [
        (31337, 1, 31000),
        (31337, 9, 31000),
        (123, 9, 123),
        (123, 1, 120),
        (254.2, 1, 255),
        (1, 1, 1),
        (1.0000001, 1, 1),
        (1.02, 1, 1.1),
        (1 / 255, 9, 0.0039),
    ],
)
def test_a_range_is_rounded_but_keeps_what_the_rules_look_for(high, examples, stored):
    assert values_of([np.r_[np.zeros(20), [high] * examples]]).high == stored


@pytest.mark.parametrize(("label", "units"), [(102, 102), (999, 1000)])
def test_rounding_leaves_a_label_inside_or_outside_the_units(label, units):
    assert (values_of([np.array([0, label])], units - 0.5).high >= units) == (label >= units)
