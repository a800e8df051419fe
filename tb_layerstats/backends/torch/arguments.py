"""The arguments of `watch` and of the trainers' callbacks."""

from collections.abc import Mapping
from typing import Any

import torch

from tb_layerstats.arguments import whole_number
from tb_layerstats.backends.torch.loop.optimizers import keys_of
from tb_layerstats.backends.torch.network import NO_SNAPSHOTS, TorchNetwork
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.options import OPTIONS, Options, refuse_unknown


class Settings:
    """They are checked at once, as far as they can be without the model."""

    limit: StepLimit | None = None
    """It is no keyword, as only `tb-layerstats run` sets it."""

    def __init__(
        self,
        loss: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
        **keywords: Any,
    ) -> None:
        _check(loss, optimizer, scaler, keywords)
        self.loss, self.optimizer, self.scaler = loss, optimizer, scaler
        self.options = Options(**{name: keywords[name] for name in keywords.keys() & OPTIONS})
        self.data = keywords.get("data")
        size, step = keywords.get("batch_size"), keywords.get("initial_step")
        self.batch_size = 0 if size is None else whole_number("batch_size", size)
        step = step.numpy()[()] if isinstance(step, torch.Tensor) else step
        self.initial_step = None if step is None else whole_number("initial_step", step, 0)

    def check_against(self, network: TorchNetwork) -> None:
        options, optimizer = self.options, self.optimizer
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


def _check(loss: object, optimizer: object, scaler: object, keywords: Mapping[str, object]) -> None:
    if not isinstance(loss, torch.nn.Module | None):
        raise TypeError(
            "loss must be a module, such as torch.nn.CrossEntropyLoss(). For a function, leave it "
            f"out: what is backpropagated is found by itself. Received: loss={loss!r:.100}"
        )
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(
            "optimizer must be an instance, such as torch.optim.Adam(model.parameters()). "
            f"Received: optimizer={optimizer!r:.100}"
        )
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler. Received: scaler={scaler!r:.100}")
    refuse_unknown(keywords, ["loss", "optimizer", "scaler"])
    if keywords.get("snapshots") is True:
        raise ValueError(NO_SNAPSHOTS)
