"""The callback for Lightning's trainer."""

import importlib
import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tb_layerstats.backends.torch.trainers.common import (
    FOLDER,
    TrainerWatcher,
    WatchingCallback,
    guarded,
)
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.lines import definition_of
from tb_layerstats.storage import files
from tb_layerstats.task.sources import Site
from tb_layerstats.task.summary import Recipe

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Lightning is published under two names, and each trainer takes only its own callbacks.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_CALLBACKS: list[Any] = [
    importlib.import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"]
]


class LayerStats(WatchingCallback, *_CALLBACKS):  # type: ignore[misc]
    """Records what every layer does under a Lightning trainer.

    ```python
    trainer = lightning.Trainer(callbacks=[ls.lightning.LayerStats()])
    ```

    Args:
        log_dir: The run's directory. By default, `layerstats` in that of the trainer's logger.
        **keywords: Those of `watch`. Steps, epochs, logs and the scaler come from the trainer.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        super().__init__(log_dir, **keywords)
        self._before_validation: dict[str, object] = {}
        self._of_validation: set[str] = set()

    def on_train_start(self, trainer: "Trainer", module: nn.Module) -> None:
        batches, length = trainer.num_training_batches, 0
        # With several optimizers, `global_step` counts the updates of each.
        if module.automatic_optimization and math.isfinite(batches):
            length = math.ceil(batches / trainer.accumulate_grad_batches)
        ends = (trainer.max_steps, (trainer.max_epochs or 0) * length)
        last = min((end for end in ends if end > 0), default=0)
        step, epoch = trainer.global_step, trainer.current_epoch
        state = TrainingState(step, epoch, epoch_length=length, last_step=last)
        # `trainer.log_dir` is a collective, which would hang if only some ranks came here.
        own = getattr(trainer.logger, "log_dir", None) or trainer.default_root_dir
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        log_dir = files.join(os.fspath(own), FOLDER)
        clips = bool(trainer.gradient_clip_val)  # Without it, the module may still clip by hand.
        recipe = Recipe("lightning", is_known=clips, clips=clips)
        watcher = self._watch(module, log_dir, scaler, state, recipe)
        with watcher.faults.guard("finding the program's lines"):
            watcher.note_line(Site.SETTINGS, definition_of(module.configure_optimizers))

    @guarded
    def on_train_batch_end(
        self,
        watcher: TrainerWatcher,
        trainer: "Trainer",
        module: nn.Module,
        outputs: object,
        batch: object,
        *_: object,
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor):
            # The trainer has divided it, so that the gradients of a step add up to a mean.
            watcher.log(loss=loss * trainer.accumulate_grad_batches)
        watcher.offer_batch(batch)
        watcher.reach(trainer.global_step)

    @guarded
    def on_validation_start(
        self, watcher: TrainerWatcher, trainer: "Trainer", module: nn.Module
    ) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    @guarded
    def on_validation_batch_start(
        self,
        watcher: TrainerWatcher,
        trainer: "Trainer",
        module: nn.Module,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        watcher.use_validation_set(dataloader_idx)

    @guarded
    def on_validation_end(
        self, watcher: TrainerWatcher, trainer: "Trainer", module: nn.Module
    ) -> None:
        metrics, earlier = trainer.callback_metrics, self._before_validation
        new = {name: value for name, value in metrics.items() if value is not earlier.get(name)}
        self._of_validation |= new.keys()
        watcher.end_validation(new)

    @guarded
    def on_train_epoch_end(
        self, watcher: TrainerWatcher, trainer: "Trainer", module: nn.Module
    ) -> None:
        # The trainer keeps the results of a validation pass however old they are.
        metrics = trainer.callback_metrics.items()
        logs = {name: value for name, value in metrics if name not in self._of_validation}
        watcher.finish_epoch(logs, is_last=trainer.should_stop)

    def on_train_end(self, trainer: "Trainer", module: nn.Module) -> None:
        self._end()

    def on_exception(self, trainer: "Trainer", module: nn.Module, exception: BaseException) -> None:
        self._end(exception)
