"""Measures models that are not training."""

import dataclasses

import keras

from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.assemble.measurer import Measurer
from tb_layerstats.assemble.variables import Gradients
from tb_layerstats.capture.backward import Backward
from tb_layerstats.record.model import Moment

BATCH_SIZE = 32


class AtRest:
    """Gradient statistics come from batches of the probe at fixed weights, and say so.

    Raises, when made, if the measurer's examples do not fit its models.
    """

    def __init__(self, measurer: Measurer, batch_size: int = 0) -> None:
        self._measurer = measurer
        self._passes: list[Backward] = []
        measurer.prepare_probes()
        for probe in (each.probe for each in measurer.probes.values()):
            model = probe.root.module
            if isinstance(model, keras.Model) and model.trainable_weights:
                size = probe.fixed_size or batch_size or probe.examples.batch_size or BATCH_SIZE
                with measurer.faults.guard("computing gradients", "They are left out"):
                    self._passes.append(Backward(measurer.subject, model, probe.examples, size))

    @property
    def uses_loss(self) -> bool:
        """False where a random projection of the outputs stands in for a loss."""
        return all(backward.uses_loss for backward in self._passes)

    def gradients(self) -> Gradients:
        """At the models' present weights."""
        window = self._measurer.options.gradient_window
        gradients = Gradients()
        for backward in self._passes:
            with self._measurer.faults.guard("computing gradients", "They are left out"):
                sums, missing = backward.sums(window if isinstance(window, int) else None)
                gradients.sums |= sums
                gradients.disconnected |= missing
        return gradients

    def measure(self, moment: Moment, summaries: bool = True) -> Measurement:
        """At the models' present weights."""
        # The noise scale means something only for one model's own loss.
        one_loss = len(self._passes) == 1 and self._passes[0].uses_loss
        batch_size = self._passes[0].batch_size if one_loss else 0
        moment = dataclasses.replace(
            moment, fixed_weights=True, population=0, batch_size=batch_size, notes=()
        )
        out = self._measurer.measure(moment, self.gradients(), summaries=summaries)
        if not self.uses_loss:
            out.note(
                "Gradients are those of a fixed random projection of the outputs. For the loss's "
                "own, compile the model and pass targets, as data=(x, y)."
            )
        return out
