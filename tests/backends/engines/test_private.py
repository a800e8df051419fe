"""The private names of Keras that only its JAX and PyTorch back ends need."""

import numpy as np
import pytest

from tb_layerstats.backends.keras import private
from tests.backends.keras.models import X, Y, fit, only_on, reset, stack

pytestmark = only_on("jax", "torch")


@only_on("jax")
def test_has_run_and_the_state_of_fit():
    reset()
    model = stack()
    model.make_train_function()
    assert not private.has_run(model.train_function)
    fit(model, epochs=1)
    assert private.has_run(model.train_function)
    vars(model)["_jax_state_synced"] = False  # As it is during a step.
    private.store_state(model, ([0 * weight.value for weight in model.weights], [], [], []))
    private.load_state(model)
    assert not any(weight.any() for weight in model.get_weights())
    assert model._jax_state_synced is False


@only_on("jax")
@pytest.mark.skipif(not private.stacks_batches(), reason="this Keras gives single batches")
def test_stacked_batches_and_the_rest():
    from keras.src.backend.jax.trainer import JAXEpochIterator

    _, _, batches = next(iter(JAXEpochIterator(X[:64], batch_size=16, steps_per_execution=3)))
    whole, rest = batches
    assert (np.shape(whole), private.is_unstacked(whole)) == ((3, 16, 6), False)
    assert (len(rest), private.is_unstacked(rest)) == (1, True)


def test_temporary_loss():
    model, shares = stack(), np.full((len(Y), 3), 1 / 3, "float32")
    with private.temporary_loss(model):
        assert float(model.compute_loss(X, Y, shares)) == pytest.approx(np.log(3))
    assert not model._compile_loss.built
