"""`LayerStats` for the trainer of Transformers, which is imported only when that is used."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tb_layerstats.backends.torch.trainers.transformers import LayerStats

__all__ = ["LayerStats"]


def __getattr__(name: str) -> type:
    if name != "LayerStats":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tb_layerstats.backends.torch.trainers.transformers import LayerStats

    return LayerStats
