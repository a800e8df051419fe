"""The weights from before the first step."""

import math

from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import Weight, WeightValues
from tb_layerstats.core.protocols import Network
from tb_layerstats.memory import HOST, WINDOW
from tb_layerstats.storage.record import Moment


class InitialWeights:
    """If they fit the budget, they are copied to the host until the probe has all its examples.

    Otherwise they have to be measured before the first update, and only what a forward pass moves
    is copied, such as the averages of batch normalisation.
    """

    def __init__(self, network: Network, moment: Moment, copies: bool | None = None) -> None:
        """`copies` overrides the budget."""
        self._network, self.moment, self._copies = network, moment, copies
        self.is_copied = True
        self.measurement: Measurement | None = None
        """What was measured before the first update, until it can be written."""
        self._values: WeightValues = {}
        self._uncopied: set[int] = set()

    def copy_new(self, untouched: bool) -> None:
        """Unless the model is `untouched`, a forward pass has already moved state such as batch
        normalisation's, and only trainable weights are still as they were."""
        weights = self._network.weights()
        if not (
            new := [w for w in weights if w.key not in self._values and w.key not in self._uncopied]
        ):
            return
        room = self._network.reducer.memory.budget(HOST, WINDOW / 2)
        self.is_copied &= (
            sum(map(_bytes, weights)) <= room if self._copies is None else self._copies
        )
        for weight in new:
            tensor = weight.describe()
            if not (untouched or tensor.trainable):
                continue
            if not self.is_copied and (tensor.purpose != "state" or _bytes(weight) > room):
                self._uncopied.add(weight.key)
            elif (value := weight.keep()) is not None:
                self._values[weight.key] = value
                room -= _bytes(weight)

    def values(self) -> WeightValues:
        """Unless they are copied, they are those of the start only until the first update."""
        present = (w for w in self._network.weights() if w.key in self._uncopied)
        return {weight.key: weight.read() for weight in present} | self._values


def _bytes(weight: Weight) -> int:
    return 4 * abs(math.prod(weight.describe().shape))
