"""Chooses the back end for a model. Each claims its own types, and anything else is refused."""

import sys
from collections.abc import Mapping

from tb_layerstats.core.protocols import Network
from tb_layerstats.selection import Selection


def network_of(models: object, selection: Selection) -> Network:
    """The back end's view of one model, or of a list or dict of several."""
    if is_torch(models):
        from tb_layerstats.backends.torch.network import TorchNetwork

        return TorchNetwork(models, selection)
    if is_keras(models):
        from tb_layerstats.backends.keras.engines.choice import keras_network

        return keras_network(models, selection)
    raise TypeError(
        "Expected a Keras 3 model, a torch.nn.Module, a tf.Module, a list of variables, or a dict "
        f'that names several, such as {{"generator": g, "critic": d}}. Received: {models!r:.200}'
    )


def is_torch(models: object) -> bool:
    """Keras layers are modules too on its PyTorch back end, but they stay Keras's."""
    return _holds(models, "torch") and not is_keras(models)


def is_keras(models: object) -> bool:
    return _holds(models, "keras") or _holds(models, "tensorflow")


def _holds(models: object, framework: str) -> bool:
    """A framework that has not been imported cannot have made the model."""
    if isinstance(models, Mapping | list | tuple):
        inner = models.values() if isinstance(models, Mapping) else models
        return any(_holds(each, framework) for each in inner)
    if not (module := sys.modules.get(framework)):
        return False
    if framework == "torch":
        return isinstance(models, module.nn.Module)
    container = module.Layer if framework == "keras" else module.Module
    return isinstance(models, (container, module.Variable))
