"""Measures models that are not training."""

import dataclasses

from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.protocols import Backward
from tb_layerstats.core.tap import Gradients
from tb_layerstats.storage.record import Moment


class AtRest:
    """Gradient statistics come from batches of the probe at fixed weights, and say so.

    Raises, when made, if the instrument's examples do not fit its models.
    """

    def __init__(self, instrument: Instrument, batch_size: int = 0) -> None:
        self._instrument = instrument
        self._passes: list[Backward] = []
        instrument.probes.prepare()
        for probe in instrument.probes.ready:
            with instrument.faults.guard("computing gradients", "They are left out"):
                self._passes += filter(None, [probe.backward(batch_size)])

    @property
    def uses_loss(self) -> bool:
        """False where a random projection of the outputs stands in for a loss."""
        return all(backward.uses_loss for backward in self._passes)

    def gradients(self) -> Gradients:
        window = self._instrument.options.gradient_window
        gradients = Gradients()
        for backward in self._passes:
            with self._instrument.faults.guard("computing gradients", "They are left out"):
                found = backward.gradients(window if isinstance(window, int) else None)
                gradients.sums |= found.sums
                gradients.disconnected |= found.disconnected
        return gradients

    def measure(self, moment: Moment, summaries: bool = True) -> Measurement:
        # The noise scale means something only for one model's own loss.
        one_loss = len(self._passes) == 1 and self._passes[0].uses_loss
        batch_size = self._passes[0].batch_size if one_loss else 0
        moment = dataclasses.replace(
            moment, fixed_weights=True, population=0, batch_size=batch_size, notes=()
        )
        out = self._instrument.measure(moment, self.gradients(), summaries=summaries)
        for backward in self._passes:
            if not backward.uses_loss:
                out.note(
                    "Gradients are those of a fixed random projection of the outputs. For the "
                    f"loss's own, {backward.way_to_a_loss}."
                )
        return out
