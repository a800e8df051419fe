"""The callback for the trainer of Transformers."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from tb_layerstats.backends.torch.trainers.common import (
    FOLDER,
    Progress,
    Settings,
    TrainerWatcher,
    guarded,
)
from tb_layerstats.storage import files

_TIMINGS = ("_runtime", "_per_second", "_time")


class LayerStats(TrainerCallback):
    """Records what every layer does under a Transformers trainer.

    ```python
    trainer = transformers.Trainer(model, args, callbacks=[ls.transformers.LayerStats()])
    ```

    Args:
        log_dir: The run's directory. By default, `layerstats` beside the trainer's own
            TensorBoard logs, which are in `output_dir/runs`.
        **keywords: Those of `watch`. Steps, epochs, logs and the scaler come from the trainer.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        self._settings = Settings(log_dir, keywords)
        self._watcher: TrainerWatcher | None = None
        self._losses: list[torch.Tensor] = []
        self._ranks = 1
        self._share = 0
        """Where calls return shares of a step's loss, the ranks that share it; else 0."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watcher": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        try:
            length = -(-len(parts["train_dataloader"]) // args.gradient_accumulation_steps)
        except TypeError:  # A stream has no length.
            length = 0
        progress = Progress(state.global_step, int(state.epoch or 0), length, state.max_steps)
        own = getattr(args, "logging_dir", None) or os.getenv("TENSORBOARD_LOGGING_DIR")
        own = os.path.expanduser(own) if own else files.join(args.output_dir, "runs")
        log_dir = files.join(own, "-".join(filter(None, (FOLDER, state.trial_name))))
        scaler = getattr(parts.get("optimizer"), "scaler", None)
        self._watcher = TrainerWatcher(parts["model"], log_dir, self._settings, scaler, progress)
        self._losses = []
        self._ranks = args.world_size if getattr(args, "average_tokens_across_devices", 0) else 1
        if self._settings.loss is None:
            self._watcher.listen_to(parts["model"], self._hear_call)

    @guarded
    def on_step_end(
        self, watcher: TrainerWatcher, args: Any, state: Any, *_: Any, **__: Any
    ) -> None:
        losses, self._losses = self._losses, []
        if losses:
            stacked = torch.stack(losses)
            watcher.log(loss=stacked.sum() * self._share if self._share else stacked.mean())
        watcher.reach(state.global_step)

    @guarded
    def on_log(
        self, watcher: TrainerWatcher, *_: Any, logs: Mapping[str, float], **__: Any
    ) -> None:
        if "loss" in logs:
            watcher.add_logs({"loss": logs["loss"]})

    @guarded
    def on_evaluate(
        self, watcher: TrainerWatcher, *_: Any, metrics: Mapping[str, float], **__: Any
    ) -> None:
        logs = {
            name.replace("eval_", "val_", 1): value
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS)
        }
        watcher.add_logs(logs, is_validation=True)

    @guarded
    def on_epoch_end(
        self, watcher: TrainerWatcher, args: Any, state: Any, control: Any, **_: Any
    ) -> None:
        watcher.finish_epoch({}, is_last=control.should_training_stop)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()

    def _hear_call(self, args: tuple, kwargs: dict[str, object], result: object) -> None:
        """The trainer shows callbacks only a running mean of the loss, every so many steps."""
        loss = result.get("loss") if isinstance(result, Mapping) else None
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            if self._watcher:
                self._watcher.study_loss(loss)
            self._losses.append(loss.detach().float().mean())
            self._share = 0 if kwargs.get("num_items_in_batch") is None else self._ranks
