"""Gradients at fixed weights, for a model that is not training."""

import itertools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from tb_layerstats.backends.torch.model.shadow import Shadow, shadow_of
from tb_layerstats.backends.torch.probe.examples import Call
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.arithmetic import ARITHMETIC
from tb_layerstats.backends.torch.tensors.memory import HOST, as_float
from tb_layerstats.backends.torch.tensors.norms import norms_of
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.backends.window import Arrays, GradientWindow, Update
from tb_layerstats.core.tap import Gradients


class FixedBackward:
    """Implements `core.protocols.Backward`. It runs a shadow in training mode.

    Unless the model returns a `loss`, a fixed random projection of its outputs stands in, which
    still shows how gradients scale from layer to layer.
    """

    way_to_a_loss = 'have the model return it in a dict, as "loss", or use watch() for a few steps'

    def __init__(
        self,
        model: nn.Module,
        call: Callable[[Shadow, Call], object],
        batches: Callable[[], Iterable[Call]],
        batch_size: int,
    ) -> None:
        """`call` runs a shadow on one of the `batches`, which all have `batch_size` examples."""
        self._model, self._call, self._batches = model, call, batches
        self.batch_size = batch_size
        self.uses_loss = False

    def gradients(self, most_batches: int | None) -> Gradients:
        window = GradientWindow(ARITHMETIC, Transfer)
        parameters = [p for p in self._model.parameters() if p.requires_grad]
        with shadow_of(self._model, training=True) as shadow:
            sources = [shadow.copy(parameter) for parameter in parameters]
            for batch in itertools.islice(self._batches(), most_batches):
                with torch.enable_grad():
                    loss = self._loss(self._call(shadow, batch))
                found = torch.autograd.grad(loss, sources, allow_unused=True)
                grads = {id(p): g for p, g in zip(parameters, found, strict=True) if g is not None}
                for norms in norms_of(grads, None):
                    dense: Arrays = {
                        (key,): grads[key].to_dense().to(as_float(grads[key])) for key in norms.keys
                    }
                    window.add(Update(norms.keys, norms.squares(), dense))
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
