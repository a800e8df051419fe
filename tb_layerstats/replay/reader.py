"""Reads a run's snapshots, and puts them into models."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import keras

from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import Module
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.backends.keras.snapshots import architecture, layout, probe_file
from tb_layerstats.backends.keras.snapshots.layout import Folder, Snapshot
from tb_layerstats.backends.keras.snapshots.weights import WeightsFile, file_crc32
from tb_layerstats.faults import Faults
from tb_layerstats.storage import files
from tb_layerstats.summary_layer import SummaryLayer
from tb_layerstats.words import listed

_CURE = (
    "Pass your own classes and functions as Replay(log_dir, custom_objects={...}), or build the "
    "model yourself and pass it as Replay(log_dir, model=...). The command takes "
    "--custom-objects and --model."
)


class Damaged(ValueError):
    """One snapshot cannot be read. The others may be fine."""

    def __init__(self, path: str, cause: Exception) -> None:
        super().__init__(f"{path} is damaged ({_brief(cause)}).")


class SnapshotReader:
    def __init__(self, log_dir: str, custom_objects: Mapping[str, object] | None) -> None:
        self.folder = _find(os.path.expanduser(log_dir))
        self.manifest = self.folder.manifest()
        self.keys: list[str] = [model["key"] for model in self.manifest["models"]]
        ours = {keras.saving.get_registered_name(SummaryLayer): SummaryLayer}
        self._custom_objects = {**ours, **(custom_objects or {})}
        self._warn = Faults(training=False).warn
        self.snapshots = {step: Snapshot(step) for step in self.folder.steps()}
        for step in list(self.snapshots):
            try:
                self.snapshots[step] = self._read(step)
            except Damaged as error:
                self.skip(step, error)

    def skip(self, step: int, error: Damaged) -> None:
        del self.snapshots[step]
        self._warn(f"{error} Step {step} is skipped.")
        if not self.snapshots:
            raise ValueError(f"None of the snapshots in {self.folder.path} can be read.")

    def examples(self) -> dict[str, TensorExamples]:
        if self.folder.has(layout.PROBE):
            try:
                with self.folder.reading(layout.PROBE) as path:
                    return probe_file.load(path)
            except (OSError, ValueError, KeyError) as error:
                damage = Damaged(self.folder / layout.PROBE, error)
                self._warn(f"{damage} It is skipped. Pass examples as data=.")
        return {}

    def new_models(self) -> dict[str, Module]:
        """Loads the `.keras` files, in Keras's safe mode."""
        return self._matched([self._new_model(index) for index in range(len(self.keys))], False)

    def adopt(self, given: object) -> dict[str, Module]:
        """Returns the user's own models under the run's keys, and builds them if need be."""
        models = architecture.in_saved_order(ModelTree(given).models, self.keys)
        if len(models) != len(self.keys):
            names = f", as a dict with the keys {self.keys}" if any(self.keys) else ""
            raise ValueError(f"model= must hold {len(self.keys)} of the run's models{names}.")
        examples = self.examples()
        for key, model in zip(self.keys, models, strict=True):
            own = examples.get(key) or examples.get("")
            has_weights = any(node.weights for node in architecture.nodes_of(key, model))
            if own and callable(model) and not getattr(model, "built", has_weights):
                x = next(own.chunks(own.batch_size or 32)).x
                # The examples may be another model's. The comparison then says what is wrong.
                with contextlib.suppress(Exception):
                    model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
        return self._matched(models, True)

    def load_weights(self, step: int, models: Mapping[str, Module]) -> None:
        for index, state in enumerate(self.snapshots[step].models):
            name = layout.weights_name(step, index)
            file = WeightsFile(architecture.nodes_of(self.keys[index], models[self.keys[index]]))
            try:
                with self.folder.reading(name) as path:
                    if file_crc32(path) != state.crc32:
                        raise OSError("its checksum is wrong")
                    file.load(path, state.flat)
            except OSError as error:
                raise Damaged(self.folder / name, error) from error
            if file.checksum() != state.checksum:
                raise ValueError(
                    f"The model does not hold the weights of {self.folder / name} after loading "
                    "them. Build it as it was in training, with the same attribute names and "
                    f"dtypes. That was with Keras {self.manifest['versions']['keras']}."
                )

    def configure(self, step: int, models: Mapping[str, Module], keep_loss: bool) -> None:
        """Freezes and compiles the models as they were. An optimizer starts afresh."""
        for (key, model), state in zip(models.items(), self.snapshots[step].models, strict=True):
            # Parents come first, because freezing a layer also freezes those inside it.
            for index, node in enumerate(architecture.nodes_of(key, model)):
                layer, trainable = node.module, index not in state.frozen
                if isinstance(layer, keras.Layer) and layer.trainable != trainable:
                    layer.trainable = trainable
            usual = isinstance(model, keras.Model) and type(model).compile is keras.Model.compile
            if usual and state.compile and not (keep_loss and model.compiled):
                try:
                    arguments = keras.saving.deserialize_keras_object(
                        state.compile, self._custom_objects, safe_mode=True
                    )
                    model.compile(**arguments)
                except Exception as error:
                    problem = "the model is left uncompiled, so it has no loss or metrics"
                    self._warn(f"{problem} ({_brief(error)}). {_CURE}")

    def _read(self, step: int) -> Snapshot:
        name = layout.entry_name(step)
        try:
            snapshot = Snapshot.from_json(self.folder.read_json(name))
            if snapshot.step != step:
                raise ValueError(f"it describes step {snapshot.step}")
            if len(snapshot.models) != len(self.keys):
                raise ValueError("a model is missing")
            for index, state in enumerate(snapshot.models):
                name = layout.weights_name(step, index)
                if (size := files.size(self.folder / name)) != state.size:
                    raise ValueError(f"it has {size:,} bytes, not {state.size:,}")
        except (OSError, ValueError) as error:
            raise Damaged(self.folder / name, error) from error
        return snapshot

    def _new_model(self, index: int) -> keras.Layer:
        name, saved = layout.model_name(index), self.manifest["models"][index]
        if saved["unsaved"]:
            raise ValueError(
                f"Only the weights of {saved['layers'][0]['name']!r} were kept, as "
                f"{saved['unsaved']}. Build it yourself, and pass it as "
                "Replay(log_dir, model=...). The command takes --model."
            )
        try:
            with self.folder.reading(name) as path:
                return keras.saving.load_model(path, self._custom_objects, False, safe_mode=True)
        except Exception as error:
            problem = f"Keras cannot load {self.folder / name} ({_brief(error)})"
            raise ValueError(f"{problem}. {_CURE}") from error

    def _matched(self, models: Sequence[object], given: bool) -> dict[str, Module]:
        for model, saved in zip(models, self.manifest["models"], strict=True):
            if found := architecture.difference(saved, model, settings=given):
                source = "model=" if given else "The model that Keras has loaded"
                raise ValueError(
                    f"{source} is not the model in {self.folder.path}: {found}. Build it as it "
                    "was in training, call it on a batch, and pass it as model=."
                )
        return dict(zip(self.keys, models, strict=True))


def _brief(error: BaseException) -> str:
    """The first sentence of the cause, which Keras wraps in the whole configuration."""
    while isinstance(error, TypeError) and (cause := error.__cause__ or error.__context__):
        if not isinstance(cause, TypeError | ValueError | NotImplementedError):
            break
        error = cause
    return " ".join(str(error).split()).split(". ")[0].rstrip(".")[:300]


def _find(log_dir: str) -> Folder:
    """Finds the snapshots from a run's directory, its `train` folder or `snapshots` itself."""
    files.require_log_dir(log_dir)
    parent, last = os.path.split(log_dir.rstrip("/"))
    places = [log_dir, parent] if last in ("train", layout.DIRECTORY) else [log_dir]
    for path in (*(files.join(place, layout.DIRECTORY) for place in places), log_dir):
        if Folder(path).steps():
            return Folder(path)
    named = (path for path, _ in files.walk(log_dir) if os.path.basename(path) == layout.DIRECTORY)
    if runs := listed((os.path.dirname(path) for path in named if Folder(path).steps()), 10):
        raise ValueError(f"{log_dir} is a folder of runs. Pass one that has snapshots: {runs}")
    raise ValueError(
        f"{log_dir} holds no snapshots. Train with LayerStats(log_dir, snapshots=True), or "
        "Recorder(log_dir, model, snapshots=True)."
    )
