"""`Replay`: go back to any moment of training."""

import contextlib
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import keras
from matplotlib.figure import Figure

from tb_layerstats.arguments import directory, whole_number, wrong
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.examples import TensorExamples, check_data
from tb_layerstats.backends.keras.snapshots.evaluation import PREFIX
from tb_layerstats.core.examples import MOST_BY_DEFAULT, Examples
from tb_layerstats.core.options import Estimator, Options, Statistics
from tb_layerstats.figures.selection import thin
from tb_layerstats.replay import movie
from tb_layerstats.replay.composition import Composition
from tb_layerstats.replay.names import parse_views
from tb_layerstats.replay.reader import SnapshotReader
from tb_layerstats.replay.stage import Stage
from tb_layerstats.selection import Patterns
from tb_layerstats.storage import summaries
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.storage.output_file import replacing
from tb_layerstats.storage.record import RUN, Moment

ProgressCallback = Callable[[float], object]


class Replay:
    """The snapshots of a run that was trained with `snapshots=True`.

    ```python
    replay = Replay("runs/moons")
    replay.model_at(replay.steps[3]).predict(x)
    replay.measure("runs/moons/binned", estimator=estimators.Binning(0.07))
    replay.animate(["boundary", "features", "loss"], "moons.gif")

    Replay(model=untrained, data=(x, y)).draw(["activations", "gradients"])
    ```

    Args:
        log_dir: The directory that `LayerStats` or `Recorder` was given. Without it, `model` is
            shown as it is, as step 0.
        custom_objects: Your own layers, losses and metrics by name, as for `load_model`.
        model: Your own instance, to load the weights into, where Keras cannot rebuild the model.
            For a `Recorder`, whatever that was given.
        data: Examples to use in place of the run's probe, in any form that `fit()` takes.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        custom_objects: Mapping[str, object] | None = None,
        model: object = None,
        data: object = None,
    ) -> None:
        if not isinstance(log_dir, str | os.PathLike) and (log_dir is not None or model is None):
            raise TypeError(
                'Pass a run, as Replay("runs/a"), or a model that was never trained, as '
                f"Replay(model=model, data=(x, y)). Received: log_dir={log_dir!r}"
            )
        if not isinstance(custom_objects, Mapping | None):
            expected = 'a dict, such as {"Block": Block}'
            raise TypeError(wrong("custom_objects", custom_objects, expected))
        check_data(data)
        self._given = {} if model is None else ModelTree(model).models
        self._reader = (
            None if log_dir is None else SnapshotReader(os.fspath(log_dir), custom_objects)
        )
        self._model, self._data = model, data
        self._examples: dict[str, Examples] | None = None

    def __repr__(self) -> str:
        source = self._reader.folder.path if self._reader else "a model as it is"
        return f"<Replay of {source}: {len(self.steps)} steps, up to {self.steps[-1]:,}>"

    @property
    def steps(self) -> list[int]:
        """The training steps that have a snapshot, in rising order."""
        return list(self._reader.snapshots) if self._reader else [0]

    def model_at(self, step: int) -> keras.Model | dict[str, keras.Model]:
        """Returns a new model with the weights of `step`, or a dict of them for several models.

        With `model=`, the weights are loaded into that instance, and it is returned.

        Args:
            step: One of `steps`.
        """
        step = self._checked(step)
        if self._reader is None:
            return self._model
        models = self._models if self._given else self._reader.new_models()
        self._reader.load_weights(step, models)
        self._reader.configure(step, models, keep_loss=bool(self._given))
        return self._model if self._given else models.get("", models)

    def measure(
        self,
        out_dir: str | os.PathLike[str],
        *,
        data: object = None,
        estimator: Estimator | None = None,
        statistics: Statistics | None = None,
        probe_size: int | None = None,
        gradient_window: int | str = 32,
        include: Patterns = None,
        exclude: Patterns = None,
        task: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Measures every snapshot again, into a run that the dashboard shows.

        Gradients come from batches of the examples at fixed weights.

        Args:
            out_dir: Where to write. It must not hold the records of a training run.
            data: Examples to use in place of the run's probe, in any form that `fit()` takes.
            estimator: The estimator of I(X;T) and I(T;Y), as for `LayerStats`.
            statistics: Your own statistics by name, as for `LayerStats`.
            probe_size: The most examples to use. By default, those that training measured.
            gradient_window: The most batches to take gradients from.
            include: Glob patterns on "layer" or "layer/tensor". By default, the run's own.
            exclude: Patterns to leave out. By default, the run's own.
            task: "binary", "multiclass", "multilabel" or "regression". By default the loss decides.
            progress: Called with the share of the work that is done, from 0 to 1.
        """
        if self._reader and include is None and exclude is None:
            include, exclude = self._reader.manifest["include"], self._reader.manifest["exclude"]
        options = Options(
            probe_size, None, gradient_window, include, exclude, estimator, statistics, task
        )
        target = os.path.expanduser(directory("out_dir", out_dir))
        check_data(data)
        if not all(moment.fixed_weights for moment in load_folder(target).moments):
            raise ValueError(
                f"{target} holds the records of a training run, which these would replace. Pass a "
                "new directory beside it."
            )
        with self._stage(options, data) as stage:
            if data is None and probe_size is not None:
                probes = stage.instrument.probes
                probes.examples = {k: _first(v, probe_size) for k, v in probes.examples.items()}
            _measure_all(stage, target, progress or _ignore)

    def draw(
        self, views: str | Sequence[str], step: int | None = None, *, columns: int | None = None
    ) -> Figure:
        """Returns a matplotlib figure of one snapshot.

        Args:
            views: One or more of "boundary", "features", "probabilities", "example_losses", "loss",
                "metric", "weights", "preactivations", "activations" and "gradients". Most take a
                layer, a pattern or a name after a colon, as in "features:hidden_2".
            step: One of `steps`. By default, the last.
            columns: The number of views in a row.
        """
        steps = None if step is None else [self._checked(step)]
        composition = self._compose(views, steps, columns, _ignore)
        composition.show(0)
        return composition.figure

    def animate(
        self,
        views: str | Sequence[str],
        path: str | os.PathLike[str],
        *,
        steps: Iterable[int] | None = None,
        columns: int | None = None,
        fps: float = 10,
        dpi: float = 100,
        progress: ProgressCallback | None = None,
    ) -> Path:
        """Writes an animation whose axes stay the same throughout, and returns its path.

        Args:
            views: The same as for `draw`.
            path: A `.gif`, or an `.mp4`, which needs the `video` extra or ffmpeg on the PATH.
            steps: The step of each frame. By default, all of `steps`, or 500 evenly spaced ones.
            columns: The number of views in a row.
            fps: Frames a second, at most 50.
            dpi: Pixels an inch, at most 400. A view is 4 inches wide.
            progress: Called with the share of the work that is done, from 0 to 1.
        """
        movie.check_rates(fps, dpi)
        target, report = movie.check_target(path), progress or _ignore
        chosen = self._frames(steps)
        composition = self._compose(views, chosen, columns, lambda share: report(share / 3))
        count = len(composition.snapshots)
        pictures = composition.render(range(count), dpi, lambda share: report((1 + 2 * share) / 3))
        with replacing(target) as partial:
            if target.suffix.lower() == ".mp4":
                movie.write_mp4(pictures, partial, fps)
            else:
                sampled = sorted({0, count // 8, count // 2, count - 1})
                samples = list(composition.render(sampled, dpi, _ignore))
                movie.write_gif(pictures, samples, count, partial, fps)
        return target

    def _frames(self, steps: Iterable[int] | None) -> list[int]:
        if steps is None:
            return thin(self.steps, movie.MOST_FRAMES)
        if not isinstance(steps, Iterable):
            raise TypeError(wrong("steps", steps, "a list of Replay.steps"))
        chosen = [self._checked(step) for step in itertools.islice(steps, movie.MOST_FRAMES + 1)]
        if not 0 < len(chosen) <= movie.MOST_FRAMES:
            raise ValueError(f"steps must hold 1 to {movie.MOST_FRAMES} of Replay.steps.")
        return chosen

    def _compose(
        self, views: object, steps: list[int] | None, columns: int | None, report: ProgressCallback
    ) -> Composition:
        requests = parse_views(views)
        columns = None if columns is None else whole_number("columns", columns)
        # A picture shows all the examples, also those that a large model's probe leaves out.
        with self._stage(Options(MOST_BY_DEFAULT), None) as stage:
            return Composition(stage, requests, steps or self.steps[-1:], columns, report)

    @functools.cached_property
    def _models(self) -> dict[str, keras.Model]:
        """These are the models that snapshots are loaded into, by their keys."""
        if self._reader:
            return self._reader.adopt(self._model) if self._given else self._reader.new_models()
        if not ModelTree(self._model).weights():
            raise ValueError(
                "The model has no weights yet. Call it on a batch, or call "
                "model.build(input_shape), before Replay(model=model)."
            )
        return self._given

    @contextlib.contextmanager
    def _stage(self, options: Options, data: object) -> Iterator[Stage]:
        """Gives a stage with the last snapshot loaded, and with `data` or the usual examples."""
        if obstacle := primitives().obstacle():
            raise RuntimeError(f"Measuring and drawing are not possible: {obstacle}.")
        stage = Stage(self._reader, self._models, bool(self._given), options)
        probes = stage.instrument.probes
        with stage.in_use():
            if data is not None:
                probes.read(data)
            elif self._examples is not None:
                probes.examples = self._examples
            elif self._data is not None:
                probes.read(self._data)
                if isinstance(self._data, Iterator):  # It can be read only once.
                    self._examples = probes.examples
            elif self._reader:
                self._examples = probes.examples = dict(self._reader.examples())
            trained_with = max(snapshot.batch_size for snapshot in stage.snapshots.values())
            if trained_with and (data is not None or self._data is not None):
                for examples in probes.examples.values():  # The probe's size depends on this.
                    examples.batch_size = trained_with
            yield stage

    def _checked(self, step: object) -> int:
        if isinstance(step, bool) or not isinstance(step, numbers.Integral):
            raise TypeError(wrong("step", step, "one of Replay.steps"))
        if int(step) not in self.steps:
            nearest = sorted(sorted(self.steps, key=lambda each: abs(each - int(step)))[:2])
            raise ValueError(
                f"There is no snapshot at step {step}. The nearest: "
                f"{' and '.join(map(str, nearest))}. The last is at step {self.steps[-1]}."
            )
        return int(step)


def _measure_all(stage: Stage, out_dir: str, progress: ProgressCallback) -> None:
    steps = list(stage.snapshots)
    stage.at_rest()  # This refuses examples that do not fit, before anything is written.
    with contextlib.closing(stage.network.writer(out_dir, stage.instrument.faults)) as writer:
        writer.open_or_explain()
        for snapshot in stage.visit(steps):
            position = snapshot.step, snapshot.epoch, snapshot.epoch_step, snapshot.epoch_length
            out = stage.at_rest().measure(Moment(*position))
            # The examples may have changed, so the probe's loss and metrics are computed again.
            out.add_logs({k: v for k, v in snapshot.logs.items() if not k.startswith(PREFIX)})
            out.add_logs(stage.evaluate())
            if snapshot.learning_rate is not None:
                out.add(RUN, {"learning_rate": snapshot.learning_rate})
            writer.write(snapshot.step, [*out.summaries, summaries.record(out.record())])
            progress((steps.index(snapshot.step) + 1) / len(steps))


def _first(examples: Examples, count: int) -> Examples:
    assert isinstance(examples, TensorExamples)
    fewer = TensorExamples(count)
    for batch in examples.batches:
        fewer.add(tuple(batch))
    fewer.close()
    fewer.batch_size = examples.batch_size
    return fewer


def _ignore(share: float) -> None:
    pass
