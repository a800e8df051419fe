"""Gradients at fixed weights, for a model that is not training."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from tb_layerstats.backends.torch.loop.window import GradientWindow, copied
from tb_layerstats.backends.torch.model.isolation import isolated
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.backends.torch.tensors.norms import norms_of
from tb_layerstats.core.variables import Gradients

if TYPE_CHECKING:
    from tb_layerstats.backends.torch.probe.forward import HookProbe


class FixedBackward:
    """Implements `core.protocols.Backward`. It runs in training mode, and leaves `.grad` alone.

    Unless the model returns a `loss`, a fixed random projection of its outputs stands in, which
    still shows how gradients scale from layer to layer.
    """

    way_to_a_loss = 'have the model return it in a dict, as "loss", or use watch() for a few steps'

    def __init__(self, probe: "HookProbe", batch_size: int) -> None:
        self._probe, self._most = probe, batch_size
        self.batch_size = probe.size_of(next(probe.chunks(batch_size)))
        self.uses_loss = False

    def gradients(self, most_batches: int | None) -> Gradients:
        probe, window = self._probe, GradientWindow()
        parameters = [p for p in probe.root.module.parameters() if p.requires_grad]
        chunks = (c for c in probe.chunks(self._most) if probe.size_of(c) == self.batch_size)
        with isolated(probe.root.module, probe.network.weights(), training=True):
            for chunk in itertools.islice(chunks, most_batches):
                with torch.enable_grad():
                    loss = self._loss(probe.call(chunk))
                found = torch.autograd.grad(loss, parameters, allow_unused=True)
                grads = {id(p): g for p, g in zip(parameters, found, strict=True) if g is not None}
                for norms in norms_of(grads, None):
                    kept = copied(grads, norms, dict.fromkeys(norms.keys, norms.values.device))
                    window.add([(p, kept[id(p)]) for p in parameters if id(p) in kept], {})
        sums = window.collect()
        return Gradients(sums=sums, disconnected=set(map(id, parameters)) - set(sums))

    def _loss(self, result: object) -> torch.Tensor:
        own = result.get("loss") if isinstance(result, Mapping) else None
        self.uses_loss = isinstance(own, torch.Tensor)
        if own is not None and self.uses_loss:
            return own.mean()
        # A plain sum would be constant under a softmax or a normalisation.
        generator = torch.Generator().manual_seed(0)
        parts = [
            (t.float() * torch.randn(t.shape, generator=generator, device=HOST).to(t.device)).sum()
            for _, t in nested.float_outputs(result)
        ]
        return sum(parts) / self.batch_size
