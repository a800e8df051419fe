"""Finds a train step's own loss. What the step returns is usually the epoch's running mean."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping

import keras
from keras import ops

from tb_layerstats.backends.keras.model.intercept import Call, mean_results, mean_updates
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.core.measurement import Logs

_NAMES = ("loss", "total_loss")
_Update = tuple[Tensor, Tensor, bool]
"""What a metric was given: the values, their weight, and whether they are in the step's scope."""


class StepLoss:
    """Listens to the step's `Mean` metrics. Make one for each step that is run or traced."""

    def __init__(self) -> None:
        self._scope = primitives().scope()
        self._updates: dict[int, list[_Update]] = {}
        self._metrics: dict[int, keras.Metric] = {}
        self._results: list[tuple[keras.Metric, Tensor]] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def on_update(call: Call) -> Nest:
            given = call.argument(0, "values"), call.argument(1, "sample_weight")
            is_in_scope = primitives().scope() == self._scope
            self._updates.setdefault(id(call.owner), []).append((*given, is_in_scope))
            self._metrics[id(call.owner)] = call.owner
            return call.proceed()

        def on_result(call: Call) -> Nest:
            self._results.append((call.owner, result := call.proceed()))
            return result

        with mean_updates(on_update), mean_results(on_result):
            yield

    def mean(self, logs: Logs) -> Tensor:
        """Returns the step's loss, or None if it reports no single one, as in a GAN."""
        updates = self._usable(logs)
        if len(updates) == 1:
            return self._mean(updates[0][0])
        return operator.truediv(*self._summed(updates)) if updates else None

    def weighted(self, logs: Logs) -> tuple[Tensor, Tensor] | None:
        """The loss times its weight, and that weight, which add up over replicas."""
        return self._summed(updates) if (updates := self._usable(logs)) else None

    def _summed(self, updates: list[_Update]) -> tuple[Tensor, Tensor]:
        total = count = 0.0
        for values, weight, _ in updates:
            weight = self._mean(1.0 if weight is None else weight)
            total, count = total + weight * self._mean(values), count + weight
        return total, count

    def _mean(self, values: Tensor) -> Tensor:
        """Returns the mean as float32, with no more ops than it takes."""
        is_tensor = primitives().is_dense(values)
        values = ops.stop_gradient(values if is_tensor else ops.convert_to_tensor(values))
        if keras.backend.standardize_dtype(values.dtype) != "float32":
            values = ops.cast(values, "float32")
        return values if values.shape == () else ops.mean(values)

    def _usable(self, logs: Logs) -> list[_Update]:
        updates = self._reported(logs)
        are_usable = all(is_in_scope and _is_scalar(weight) for _, weight, is_in_scope in updates)
        return updates if are_usable else []

    def _reported(self, logs: Logs) -> list[_Update]:
        logs = logs if isinstance(logs, Mapping) else {}
        for name in _NAMES:
            if name in logs:
                return self._behind(name, logs)
            for metric in self._metrics.values():
                if metric.name == name:
                    return self._updates[id(metric)]
        return []

    def _behind(self, name: str, logs: Mapping[str, object]) -> list[_Update]:
        """What the step has added to a reported mean, or else the reported number itself."""
        for metric, result in sorted(self._results, key=lambda pair: pair[0].name != name):
            if _is_same(logs[name], result):
                return self._updates.get(id(metric), [])
        # It could have been put together from running means.
        for metric, result in self._results:
            if "loss" in metric.name or not any(_is_same(x, result) for x in logs.values()):
                return []
        return [(logs[name], None, True)]


class TrackedLoss(StepLoss):
    """For `torch.compile`: it knows only the model's metrics that are named as a loss.

    Its `methods` must stand in for their `update_state`. They only append to a list, which the
    compiler follows without a break.
    """

    def __init__(self, model: keras.Model) -> None:
        means = [metric for metric in model.metrics if isinstance(metric, keras.metrics.Mean)]
        self._given: dict[str, list[_Update]] = {name: [] for name in _NAMES}
        self.methods = [(each, self._noting(each)) for each in means if each.name in _NAMES]

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        for updates in self._given.values():
            updates.clear()
        yield

    def _reported(self, logs: Logs) -> list[_Update]:
        return next(filter(None, self._given.values()), [])

    def _noting(self, metric: keras.Metric) -> Callable[..., Tensor]:
        original, updates = metric.update_state, self._given[metric.name]

        def update_state(values: Tensor, sample_weight: Tensor = None) -> Tensor:
            updates.append((ops.stop_gradient(values), sample_weight, True))
            return original(values, sample_weight=sample_weight)

        return update_state


def _is_same(reported: object, result: Tensor) -> bool:
    """In an eager step, Keras turns each result into a float."""
    if isinstance(reported, float) and not len(result.shape):
        return repr(float(reported)) == repr(float(result))  # This also matches NaN.
    return reported is result


def _is_scalar(weight: Tensor) -> bool:
    return not isinstance(weight, list | tuple) and not len(getattr(weight, "shape", ()))
