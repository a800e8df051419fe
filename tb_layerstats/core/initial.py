"""The weights from before the first step, held until the probe has its examples."""

from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Network
from tb_layerstats.storage.record import Moment


class InitialWeights:
    def __init__(self, network: Network, moment: Moment) -> None:
        self._network, self.moment = network, moment
        self.values: WeightValues = {}

    def copy_new(self, untouched: bool) -> None:
        """Unless the model is `untouched`, a forward pass has already moved state such as batch
        normalisation's, and only trainable weights are still as they were."""
        for weight in self._network.weights():
            wanted = weight.key not in self.values and (untouched or weight.describe().trainable)
            if wanted and (value := weight.keep()) is not None:
                self.values[weight.key] = value
