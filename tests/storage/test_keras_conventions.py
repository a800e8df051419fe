"""Records that name no framework get the fields that a back end states today."""

import numpy as np
import pytest

from tb_layerstats.storage.history import History
from tb_layerstats.storage.keras_conventions import layer_keys
from tb_layerstats.storage.record import Layer, Moment, Record, Tensor


def read(kind, name, shape, layer="a", std=0.0, **moment):
    rows = {Tensor(layer, name, "weight", shape): {"weight_std": std, "stable_rank": 2}}
    record = Record.build(Moment(**{"step": 0} | moment), [Layer(layer, kind)], rows)
    return History("run", [record])


@pytest.mark.parametrize(
    ("kind", "name", "shape", "purpose", "is_main", "is_kernel"),
    [
        ("Dense", "kernel", (3, 4), "matrix", True, True),
        ("SeparableConv2D", "depthwise_kernel", (3, 3, 4, 1), "matrix", False, True),
        ("LSTMCell", "recurrent_kernel", (4, 16), "recurrent", False, True),
        ("Embedding", "embeddings", (9, 4), "embedding", False, True),
        ("Custom", "w", (3, 4), "", False, True),
        ("EinsumDense", "bias", (2, 4), "bias", False, False),
        ("PReLU", "alpha", (8, 4), "scale", False, False),
        ("BatchNormalization", "moving_mean", (4,), "state", False, False),
    ],
)
def test_a_variables_name_gives_its_purpose(kind, name, shape, purpose, is_main, is_kernel):
    [tensor] = read(kind, name, shape).tensors
    assert (tensor.purpose, tensor.is_main, tensor.is_kernel) == (purpose, is_main, is_kernel)
    assert tensor.units == shape[-1]


@pytest.mark.parametrize(
    ("kind", "layer", "family"),
    [
        ("BatchNormalization", "a", "batch_norm"),
        ("GRUCell", "gru/cell", "gated_cell"),
        ("SimpleRNN", "a", "simple_rnn"),
        ("EinsumDense", "attention/key", "query_or_key"),
        ("Dense", "a", ""),
    ],
)
def test_a_layers_class_or_name_gives_its_family(kind, layer, family):
    assert read(kind, "kernel", (2, 2), layer).layers[0].family == family


def test_only_a_bias_at_step_0_shows_whether_the_model_is_fresh():
    def origin(kind="Dense", name="bias", size=4, **options):
        return read(kind, name, (size,), **options).tensors[0].origin

    assert (origin(), origin(std=0.1)) == ("fresh", "trained")
    assert origin(step=5) == origin("LSTMCell") == origin(size=1) == origin(name="gamma") == ""


@pytest.mark.parametrize("moment", [{}, {"framework": "torch", "own_statistics": ("stable_rank",)}])
def test_a_users_statistic_in_an_old_record_stays_theirs_under_a_built_in_name(moment):
    history = read("Dense", "kernel", (2, 2), **moment)
    assert history.framework == moment.get("framework", "keras")
    assert history.own_statistics == {"stable_rank"}
    assert history.get("stable_rank", "a", "kernel") == [2]
    assert np.isnan(history.built_in("stable_rank")).all()


def test_a_record_that_names_its_framework_is_left_as_it_is():
    history = read("LSTMCell", "bias", (4,), framework="torch")
    assert history.layers == [Layer("a", "LSTMCell")]
    assert history.tensors == [Tensor("a", "bias", "weight", (4,))]
    assert history.own_statistics == set()


def test_keras_numbers_become_positions_and_chosen_names_stay():
    names = ["dense_3", "mine_2", "dense_9", "dense_9#2", "block_4/dense_11", "block_7/dense_12"]
    layers = [Layer(name, "Dense") for name in names]
    keys = ["dense@0", "mine_2", "dense@1", "dense@1#2", "block@0/dense@0", "block@1/dense@0"]
    assert list(layer_keys("keras", layers).values()) == keys
    assert list(layer_keys("torch", layers).values()) == names
