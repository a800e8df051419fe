"""Checks the arguments that `watch` and the trainers' callbacks add to those of `Recorder`."""

import difflib
import inspect
from collections.abc import Mapping

import torch

from tb_layerstats.backends.torch.loop.updates import keys_of
from tb_layerstats.backends.torch.network import NO_SNAPSHOTS, TorchNetwork
from tb_layerstats.core.options import Options
from tb_layerstats.recorder import Recorder

_KEYWORDS = [
    name
    for name, parameter in inspect.signature(Recorder).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def check_arguments(
    loss: object, optimizer: object, scaler: object, keywords: Mapping[str, object]
) -> None:
    if not isinstance(loss, torch.nn.Module | None):
        raise TypeError(
            "loss must be a module, such as torch.nn.CrossEntropyLoss(). For a function, leave it "
            f"out and call recorder.log(loss=value) in each step. Received: loss={loss!r:.100}"
        )
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(
            "optimizer must be an instance, such as torch.optim.Adam(model.parameters()). "
            f"Received: optimizer={optimizer!r:.100}"
        )
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler. Received: scaler={scaler!r:.100}")
    for name in keywords.keys() - _KEYWORDS:
        close = difflib.get_close_matches(name, [*_KEYWORDS, "loss", "optimizer", "scaler"], 1)
        cure = f"Did you mean {close[0]}=?" if close else f"It takes {', '.join(_KEYWORDS)}."
        raise TypeError(f"There is no keyword {name}=. {cure}")
    if keywords.get("snapshots") is True:
        raise ValueError(NO_SNAPSHOTS)


def check_against(
    network: TorchNetwork, options: Options, optimizer: torch.optim.Optimizer | None
) -> None:
    keys = set() if optimizer is None else keys_of(optimizer)
    if keys and network.is_built() and not keys & {weight.key for weight in network.weights()}:
        raise ValueError(
            "optimizer= updates none of this model's parameters. Pass the optimizer that was "
            "made from model.parameters(), or leave optimizer= out."
        )
    for name in ("statistics", "check_numerics"):
        if getattr(options, name) and network.is_sharded():
            raise ValueError(
                f"{name}= needs whole tensors, and the model is sharded. Leave it out."
            )
