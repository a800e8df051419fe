"""What the calls of the loss under `no_grad` show of a validation pass."""

import torch
from torch import nn

from tb_layerstats.backends.torch.loop.capture import Capture
from tb_layerstats.backends.torch.loop.events import Events, Listener, Update
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.ranks.mean import OverRanks
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.scalars import held
from tb_layerstats.core.calls import Head
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.stats.reducer import Reducer


class ValidationPasses(Listener):
    """Adds each pass to the record of the step that it follows, and sends `on_validation_end`.

    A pass is over when training turns out to have gone on.
    """

    part = "following the validation"

    def __init__(
        self,
        training: TrainingRun,
        instrument: Instrument,
        writer: Writer,
        events: Events,
        ranks: Ranks,
        capture: Capture,
    ) -> None:
        self._training, self._instrument, self._writer = training, instrument, writer
        self._events, self._ranks, self._capture = events, ranks, capture
        self._present: _Pass | None = None
        self._has_stepped = self._is_in_step = False

    def on_validation_loss(
        self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor
    ) -> None:
        if not self._has_stepped:
            return
        if self._present is None:
            # One rank sees only its share of the examples.
            wants_curves = self._training.on_validation_begin() and not self._ranks.all_are_watching
            head = self._scored_head() if wants_curves else None
            self._present = _Pass(head, self._instrument.network.reducer)
        self._present.add(loss, arguments, value)

    def end(self) -> dict[str, object]:
        """Ends the pass, if there is one, and returns its logs for the caller to add."""
        ended, self._present = self._present, None
        if ended is None or not ended.count:
            return {}
        if ended.curves:
            self._training.on_validation_end(ended.curves, self._writer)
        self._events.send(Listener.on_validation_end)
        loss, topic = ended.loss(), f"validation/{self._training.progress.step}"
        if self._ranks.all_are_watching:  # Many loops validate on the first rank only.
            loss = OverRanks(self._ranks, topic, loss, ended.count, stands_alone=True)
        return {"val_loss": loss}

    def report(self) -> None:
        if self._present and (logs := self.end()):
            self._training.on_logs(logs)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        self.report()

    def on_loss(self, value: object) -> None:
        self._is_in_step = True
        self.report()

    def on_backward(self) -> None:
        self.report()

    def before_update(self, update: Update) -> None:
        self.report()

    def on_step_end(self, count: int, losses: object) -> None:
        self._has_stepped, self._is_in_step = True, False
        self.report()

    def _scored_head(self) -> Head | None:
        """The output that the calls of the loss score, if there can be no doubt."""
        probes = self._instrument.probes
        if not self._is_in_step:  # Otherwise more examples are to come.
            self._capture.stop()
            probes.try_to_prepare(self._training.faults)
        found = [head for probe in probes.ready for head in probe.heads]
        is_clear = len(found) == 1 and self._capture.one_loss_a_call
        selects = self._instrument.network.selection.selects
        return found[0] if is_clear and selects(*found[0].output.key) else None


class _Pass:
    def __init__(self, head: Head | None, reducer: Reducer) -> None:
        """With a `head`, precision-recall is collected too."""
        self.curves = CurveCollector() if head else None
        self.count = 0
        self._head, self._reducer = head, reducer
        self._total: torch.Tensor | float = 0.0

    def add(self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor) -> None:
        scores = arguments[0] if arguments else value
        # A smaller last batch must not count as much as the others.
        averages = getattr(loss, "reduction", "mean") != "sum"
        weight = len(scores) if scores.ndim and averages else 1
        self._total = self._total + weight * value.detach().float().mean()
        self.count += weight
        if self._head and self.curves and len(arguments) > 1:
            by_class = isinstance(loss, heads.CATEGORICAL) or scores.ndim > arguments[1].ndim
            axis = 1 if by_class else getattr(self._head, "class_axis", None)
            # The loss may have been given a flattened view.
            axis = None if axis is None or scores.ndim == 1 else min(axis, scores.ndim - 1)
            self.curves.add(
                [(self._head, heads.scored(self._reducer, scores, arguments[1], axis)())]
            )

    def loss(self) -> object:
        return held(self._total / self.count)
