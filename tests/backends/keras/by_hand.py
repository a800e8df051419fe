"""Slow, obvious ways to get the gradients, weights and outputs that the package measures."""

import contextlib
from collections import defaultdict

import keras
import numpy as np
import pytest

from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.private import optimizer_variables


class Stacked(keras.callbacks.Callback):
    """Needs `steps_per_execution=1` and on TensorFlow no XLA."""

    def __init__(self):
        super().__init__()
        self.step = 0
        self.weights = {}
        self.updates = defaultdict(list)
        """{name: [(step, gradient, weight before)]}"""

    def on_train_begin(self, logs=None):
        method = "stateless_apply" if keras.backend.backend() == "jax" else "apply"
        for optimizer in vars(self.model).values():
            if isinstance(optimizer, keras.optimizers.Optimizer):
                vars(optimizer)[method] = self._spy(optimizer, method)

    def on_train_batch_end(self, batch, logs=None):
        self.model  # noqa: B018  On JAX, this brings the step's result into the variables.
        self.weights[self.step + 1] = {name: v.numpy() for name, v in self._named().items()}
        self.step += 1

    def _named(self):
        return {(w.layer, w.name): w.variable for w in ModelTree(self._model).weights()}

    def _spy(self, optimizer, method):
        def spying(*arguments):
            if method == "apply":
                gradients, variables = arguments
                values, scale = [v.value for v in variables], optimizer.scale_loss(1.0)
            else:
                (own, gradients, values), variables = arguments, optimizer_variables(optimizer)
                with keras.StatelessScope(list(zip(optimizer.variables, own, strict=True))):
                    scale = optimizer.scale_loss(1.0)
            names = {id(variable): name for name, variable in self._named().items()}
            given = [e for e in zip(gradients, values, variables, strict=True) if e[0] is not None]
            pairs = [(gradient, variable) for gradient, _, variable in given]

            def store(scale, *arrays):
                scale, arrays = float(scale), [np.asarray(array) for array in arrays]
                dense = [np.float64(array) / scale for array in arrays[: len(pairs)]]
                skips = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
                if not skips or all(np.isfinite(gradient).all() for gradient in dense):
                    for (_, v), g, w in zip(pairs, dense, arrays[len(pairs) :], strict=True):
                        self.updates[names[id(v)]].append((self.step + 1, g, np.float64(w)))
                return True

            with _after(store, [scale, *(each[part] for part in (0, 1) for each in given)]):
                return getattr(type(optimizer), method)(optimizer, *arguments)

        return spying


def _after(store, tensors):
    """Has the step call `store` with the tensors' values, before the ops that are made inside."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
        return tf.control_dependencies([tf.numpy_function(store, tensors, tf.bool)])
    if keras.backend.backend() == "jax":
        import jax

        jax.debug.callback(store, *tensors)
    else:
        store(*map(keras.ops.convert_to_numpy, tensors))
    return contextlib.nullcontext()


def gradient_statistics(gradients):
    stacked = np.stack(gradients)
    mean, std = np.linalg.norm(stacked.mean(axis=0)), np.linalg.norm(stacked.std(axis=0))
    expected = {
        "grad_mean_norm": mean,
        "grad_norm": np.linalg.norm(stacked[-1]),
        "grad_abs_mean": np.abs(stacked[-1]).mean(),
        "grad_std": stacked[-1].std(),
    }
    if len(gradients) > 1 and mean < 10 * std:
        expected |= {"grad_std_norm": std, "grad_snr": mean / std}
    return expected


def assert_matches(table, stacked, window=32, rel=1e-4):
    """The trace, and every record after the first, against the stacked weights and gradients."""
    assert stacked.updates
    by_step = defaultdict(dict)
    for name, updates in stacked.updates.items():
        for step, gradient, _ in updates:
            by_step[step][name] = np.square(gradient).sum()
    norms = {step: sum(squares.values()) ** 0.5 for step, squares in by_step.items()}
    assert table.traced("grad_global_norm") == pytest.approx(norms, rel=rel)
    for previous, step in zip(table.steps, table.steps[1:], strict=False):
        assert set(table.tensors("weight_norm", step)) == set(stacked.weights[step])
        squares = 0.0
        for name, weight in stacked.weights[step].items():
            weight = np.float64(weight)
            expected = {"weight_norm": np.linalg.norm(weight), "weight_std": weight.std()}
            updates = [
                u
                for u in stacked.updates.get(name, ())
                if max(previous, step - window) < u[0] <= step
            ]
            if updates:
                expected |= gradient_statistics([gradient for _, gradient, _ in updates])
                squares += expected["grad_norm"] ** 2
                changed = [before for _, _, before in updates if (before != weight).any()]
                if changed and changed[-1].any():
                    change = np.linalg.norm(weight - changed[-1])
                    expected["update_ratio"] = change / np.linalg.norm(changed[-1])
                own = table.cells.get((step, *name, "window"), table[step, "", "", "window"])
                assert own == len(updates), (step, name)
            else:
                assert (step, *name, "grad_mean_norm") not in table
            for statistic, value in expected.items():
                key = (step, *name, statistic)
                assert table[key] == pytest.approx(value, rel=rel, abs=1e-7), key
        if squares:
            assert table[step, "", "", "grad_global_norm"] == pytest.approx(squares**0.5, rel=rel)


def layer_outputs(model, names, run):
    """What the first call of each named layer returns during `run`."""
    found = {}

    def spying(name, call):
        def spy(*args, **kwargs):
            result = call(*args, **kwargs)
            found.setdefault(name, np.float64(keras.ops.convert_to_numpy(result)))
            return result

        return spy

    for name in names:
        layer = model
        for part in name.split("/"):
            layer = layer.get_layer(part)
        vars(layer)["call"] = spying(name, layer.call)
    with keras.StatelessScope():
        run()
    return found
