"""Keeps a snapshot at each measurement. Nothing here assigns to a model."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import keras

from tb_layerstats import __version__
from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.model.variables import dtype_of, size_of
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.backends.keras.snapshots import architecture, evaluation, layout, probe_file
from tb_layerstats.backends.keras.snapshots.layout import Folder, ModelState, Snapshot
from tb_layerstats.backends.keras.snapshots.weights import WeightsFile
from tb_layerstats.core.examples import Examples
from tb_layerstats.core.model import WeightValues
from tb_layerstats.faults import Faults
from tb_layerstats.silence import without_warnings
from tb_layerstats.storage import files
from tb_layerstats.storage.record import RUN, Record

_Examples = Mapping[str, TensorExamples]
GIGABYTE = 10**9
_USUAL_COUNT = 100
"""The number of measurements to assume where the end of training is not known."""


class SnapshotWriter:
    """Raises `ValueError`, when made or from `check`, if the directory is another model's."""

    def __init__(
        self, log_dir: str, network: ModelTree, engine: Engine, faults: Faults, expected: int
    ) -> None:
        self._folder = Folder(files.join(log_dir, layout.DIRECTORY))
        self._network, self._faults, self._expected = network, faults, expected
        self._engine = engine
        self._manifest: dict[str, Any] | None = None
        self._models = list(network.models.items())
        if self._folder.steps():
            self._manifest = self._folder.manifest()
            keys = [model["key"] for model in self._manifest["models"]]
            if len(keys) != len(self._models):
                self._refuse(f"there are {len(self._models)} models, not {len(keys)}")
            ordered = architecture.in_saved_order(network.models, keys)
            self._models = list(zip(keys, ordered, strict=True))
        self._checked: set[str] = set()
        self._flat: dict[int, bool] = {}
        self._last: Snapshot | None = None
        self._initial_rate = _learning_rate(network)
        if network.is_built():
            self.check()

    def check(self) -> None:
        """Compares each model with the saved one, as soon as it has been built."""
        for index, (key, model) in enumerate(self._models):
            if key not in self._checked and _is_ready(key, model):
                self._compare(index)
                self._checked.add(key)
                if len(self._checked) == len(self._models):
                    self._announce_size()

    def save(
        self, record: Record, examples: Mapping[str, Examples], weights: WeightValues | None
    ) -> None:
        """Saves the present weights, or `weights` in their place."""
        step = record.moment.step
        try:
            self._save(record, cast(_Examples, examples), weights)
        except Exception:
            if not self._folder.has(layout.entry_name(step)):  # Weights are of no use without it.
                for index in range(len(self._models)):
                    self._folder.remove(layout.weights_name(step, index))
            raise

    def _save(self, record: Record, examples: _Examples, weights: WeightValues | None) -> None:
        moment, row = record.moment, record.layout.tensors.index(RUN)
        columns = record.columns.items()
        numbers = {name: float(c.values[c.rows == row][0]) for name, c in columns if row in c.rows}
        rate = numbers.get("learning_rate", None if weights is None else self._initial_rate)
        logs = {k.removeprefix("logs/"): v for k, v in numbers.items() if k.startswith("logs/")}
        position = moment.step, moment.epoch, moment.epoch_step, moment.epoch_length
        snapshot = Snapshot(*position, moment.batch_size, rate, logs)
        if self._last and self._last.step == moment.step:  # Only the logs are new.
            snapshot.models = self._last.models
            if snapshot.learning_rate is None:
                snapshot.learning_rate = self._last.learning_rate
        else:
            with _leaving_no_trace():
                snapshot.models = self._save_models(moment.step, examples, weights)
        if snapshot.models and weights is not None and not snapshot.logs:
            # Training has logged nothing at its start. Where this fails, `Replay` tries again.
            with _leaving_no_trace(), contextlib.suppress(Exception):
                [(key, model)] = self._network.models.items()
                own = examples.get(key) or examples[""]
                if evaluation.can_evaluate(model, own) and evaluation.is_safe_in_training(model):
                    evaluate = evaluation.Evaluation(self._engine, model, own, training=True)
                    snapshot.logs = evaluate(weights)
        if snapshot.models:  # The entry is what makes a snapshot exist, so it comes last.
            self._folder.write_json(layout.entry_name(moment.step), snapshot.to_json())
            self._last = snapshot

    def _save_models(
        self, step: int, examples: _Examples, weights: WeightValues | None
    ) -> list[ModelState]:
        if unbuilt := [key for key, model in self._models if not _is_ready(key, model)]:
            if step:
                self._faults.warn(f"no snapshots are kept until {unbuilt[0]!r} has been built.")
            return []
        self.check()
        for index in range(len(self._models)):
            self._compare(index, settings=False)  # It may have gained layers since.
        is_first = self._last is None and not self._drop_from(step)
        if weights is not None and any(w.key not in weights for w in self._network.weights()):
            return []
        if is_first:
            self._save_architecture()
        states = [self._save_weights(step, index, weights) for index in range(len(self._models))]
        held = {name: each for name, each in examples.items() if each.size}
        if held and not self._folder.has(layout.PROBE):
            try:
                with self._folder.writing(layout.PROBE) as path:
                    probe_file.save(path, held)
            except Exception as error:
                # A full disk gets one warning, whichever of a snapshot's files it stops first.
                part = "saving a snapshot" if isinstance(error, OSError) else "saving the probe"
                self._faults.report(part, error, "Until the probe is saved, Replay will need data=")
        return states

    def _drop_from(self, step: int) -> bool:
        """Removes the snapshots at or after `step`, as with records. Says whether any remain."""
        steps = self._folder.steps()
        kept = {each for each in steps if each < step}
        # Entries go first, and the latest first: at any moment, what is left is a whole run.
        for each in reversed(steps[len(kept) :]):
            self._folder.remove(layout.entry_name(each))
        for name in files.names_in(self._folder.path):
            if name.startswith(layout.PARTIAL) or layout.step_of(name) not in (None, *kept):
                self._folder.remove(name)
        return bool(kept)

    def _save_architecture(self) -> None:
        self._folder.remove(layout.PROBE)
        self._models = list(self._network.models.items())
        models = []
        for index, (key, model) in enumerate(self._models):
            entry: dict[str, Any] = {"key": key, "unsaved": self._save_model(index, model)}
            models.append(entry | {"layers": architecture.describe(key, model)})
        manifest = {
            "format": layout.FORMAT,
            "versions": {"tb_layerstats": __version__, "keras": keras.version()},
            **self._network.selection._asdict(),
            "models": models,
        }
        self._folder.write_json(layout.MANIFEST, manifest)
        self._manifest = manifest

    def _save_model(self, index: int, model: object) -> str | None:
        """Returns the reason if there can be no `.keras` file."""
        self._folder.remove(layout.model_name(index))
        if not isinstance(model, keras.Layer):
            return "it is not a Keras model"
        try:
            with self._folder.writing(layout.model_name(index)) as path, open(path, "wb") as file:
                # Given a name, Keras has HDF5 write a large model's weights to the disk beside it,
                # where a failed write would crash the process.
                del file.raw.name  # type: ignore[attr-defined]
                keras.saving.save_model(model, file, zipped=False)  # An open file is always zipped.
        except OSError:
            raise
        except Exception as error:
            return f"Keras could not save it ({' '.join(str(error).split())[:200]})"
        return None

    def _save_weights(self, step: int, index: int, values: WeightValues | None) -> ModelState:
        nodes = architecture.nodes_of(*self._models[index])
        file = WeightsFile(nodes, values)
        content, self._flat[index] = file.to_bytes(self._engine, self._flat.get(index))
        with self._folder.writing(layout.weights_name(step, index)) as path:
            path.write_bytes(content)
        frozen = [i for i, node in enumerate(nodes) if not getattr(node.module, "trainable", True)]
        checks = len(content), zlib.crc32(content), file.checksum()
        return ModelState(*checks, self._flat[index], frozen, _compiled(nodes[0].module))

    def _compare(self, index: int, settings: bool = True) -> None:
        if self._manifest:
            saved, model = self._manifest["models"][index], self._models[index][1]
            if found := architecture.difference(saved, model, settings):
                self._refuse(found)

    def _refuse(self, difference: str) -> None:
        raise ValueError(
            f"{self._folder.path} holds the snapshots of a different model: in this one, "
            f"{difference}. Nothing was overwritten. Choose another log_dir, or delete that folder."
        )

    def _announce_size(self) -> None:
        variables = (weight.variable for weight in self._network.weights())
        each = sum(size_of(v) * dtype_of(v).itemsize for v in variables)
        # The model file counts three times, because it holds Adam's state too.
        total = each * ((self._expected or _USUAL_COUNT) + 3)
        if total > GIGABYTE:
            count = f"{self._expected:,}" if self._expected else f"every {_USUAL_COUNT}"
            self._faults.warn(
                f"snapshots will take about {total / GIGABYTE:,.1f} GB in {self._folder.path} for "
                f"{count} measurements, at {each / 1e6:,.0f} MB each. For fewer, set schedule=."
            )


def _is_ready(key: str, model: object) -> bool:
    """Only its variables show that a `tf.Module`, or a GAN that is never called, has been built."""
    nodes = architecture.nodes_of(key, model)
    return any(node.weights for node in nodes) or all(
        getattr(node.module, "built", False) for node in nodes
    )


def _learning_rate(network: ModelTree) -> float | None:
    """The first record has no learning rate, as no optimizer has been seen by then."""
    with contextlib.suppress(Exception):
        [model] = network.models.values()
        if type(model).compile is keras.Model.compile:  # A GAN's `optimizer` is never used.
            return float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))
    return None


def _compiled(model: keras.Model) -> dict[str, Any] | None:
    with contextlib.suppress(Exception):
        return dict(json.loads(json.dumps(model.get_compile_config()))) or None
    return None


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keras's warnings about saving are no concern of someone who is training."""
    with primitives().own_random_streams(), without_warnings():
        yield
