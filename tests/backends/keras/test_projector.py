import json

import keras
import numpy as np
import pytest
from keras import layers
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
from werkzeug.test import Client

import tb_layerstats as ls
from tb_layerstats.backends.keras.stock.projector import label_lines
from tb_layerstats.storage import files
from tests.backends.keras.models import IDS, Y, fit, stack
from tests.support import quiet


def model_with_a_table():
    return stack(layers.Embedding(20, 4, name="words"), layers.Flatten(), shape=(7,))


def test_the_projector_serves_the_points_and_their_labels(tmp_path):
    words = ["", "層", *map(str, range(18))]
    (tmp_path / "words.tsv").write_text("\n".join(words), encoding="utf-8")
    model = model_with_a_table()
    callback = ls.LayerStats(tmp_path, embeddings_freq=1, embeddings_metadata="words.tsv")
    with quiet():
        fit(model, callback, x=IDS, y=Y)

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(tmp_path))
    routes = ProjectorPlugin(
        TBContext(logdir=str(tmp_path), data_provider=provider)
    ).get_plugin_apps()

    def get(route):
        return Client(routes[route]).get("/?run=train&name=words").data

    assert json.loads(get("/runs")) == ["train"]
    assert json.loads(get("/info"))["embeddings"][0]["tensorShape"] == [20, 4]
    points = np.frombuffer(get("/tensor"), np.float32).reshape(20, 4)
    np.testing.assert_allclose(points, model.layers[0].embeddings.numpy(), rtol=1e-6)
    assert get("/metadata").decode().splitlines() == ["(blank)", *words[1:]]


@pytest.mark.parametrize("place", ["", "ram://"])
def test_log_dir_gets_the_stock_configuration(place, tmp_path):
    (tmp_path / "words").write_text("\n".join(map(str, range(20))))
    ours = f"{place}projector" if place else str(tmp_path / "ours")
    for kind, log_dir in ((keras.callbacks.TensorBoard, tmp_path), (ls.LayerStats, ours)):
        metadata = {"words": str(tmp_path / "words")}
        callback = kind(log_dir, embeddings_freq=1, embeddings_metadata=metadata)
        with quiet():
            fit(model_with_a_table(), callback, x=IDS, y=Y)
    name = "projector_config.pbtxt"
    assert files.read(files.join(ours, name)) == (tmp_path / name).read_bytes()
    assert files.read(files.join(ours, "train", "labels_0.tsv")).split()[-1] == b"19"


def test_an_unknown_layer_fails_before_training(tmp_path):
    callback = ls.LayerStats(tmp_path, embeddings_freq=1, embeddings_metadata={"word": "a.tsv"})
    with pytest.raises(ValueError, match=r"Use one of \['words'\]"):
        fit(model_with_a_table(), callback, x=IDS, y=Y)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é\nb c", "é\r\nb c\r\n", "é\rb c\r", "é\nb c\n\n \n"])
def test_labels_as_editors_save_them(text, encoding, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert label_lines(str(tmp_path / "labels"), 2) == ["é", "b c"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("word\tn\n\t0\nb\t1\n\n\t\n", ["word\tn", "\t0", "b\t1"]),
        ("\n \n\n", ["(blank)", "(blank) "]),
    ],
)
def test_blank_labels_keep_their_rows(text, lines, tmp_path):
    (tmp_path / "labels").write_text(text)
    assert label_lines(str(tmp_path / "labels"), 2) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"word\na\nb\n", "3 labels for 2 rows"),
        ("é\nb".encode("cp1252"), "save it as UTF-8"),
        (b"a\t1\nb\t2\n", "lacks a header"),
        (b"a\t1\nb\t2\n\n", "lacks a header"),
        (b"a\t1\r\nb\t2\r\n\t\r\n", "lacks a header"),
        (b"a\t1\n\nb\t2\n", "line 2 of"),
        (b"title\na\t1\n", "line 2 of"),
        (b"b\n\n", "1 labels for 2 rows"),
    ],
)
def test_labels_that_might_land_on_the_wrong_points_are_refused(data, message, tmp_path):
    (tmp_path / "labels").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        label_lines(str(tmp_path / "labels"), 2)
