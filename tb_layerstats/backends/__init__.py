"""One package for each framework. Each is imported only when a model of its kind is given."""

import sys
from collections.abc import Mapping

from tb_layerstats.core.protocols import Network
from tb_layerstats.selection import Selection


def network_of(models: object, selection: Selection) -> Network:
    """The back end's view of one model, or of a dict that names several."""
    if is_torch(models):
        from tb_layerstats.backends.torch.network import TorchNetwork

        return TorchNetwork(models, selection)
    from tb_layerstats.backends.keras.network import KerasNetwork

    return KerasNetwork(models, selection)


def is_torch(models: object) -> bool:
    """Keras layers are modules too on its PyTorch back end, but they stay Keras's."""
    torch, keras = sys.modules.get("torch"), sys.modules.get("keras")
    return torch is not None and any(
        isinstance(model, torch.nn.Module) and not (keras and isinstance(model, keras.Layer))
        for model in (models.values() if isinstance(models, Mapping) else [models])
    )
