"""The callback for the trainer of Transformers."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tb_layerstats.backends.torch.trainers.common import (
    FOLDER,
    TrainerWatcher,
    WatchingCallback,
    guarded,
)
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.storage import files

_TIMINGS = ("_runtime", "_per_second", "_time")


class LayerStats(WatchingCallback, TrainerCallback):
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
        super().__init__(log_dir, **keywords)
        self._losses: list[torch.Tensor] = []
        self._ranks = 1
        self._share = 0
        """Where calls return shares of a step's loss, the ranks that share it; else 0."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        try:
            length = -(-len(parts["train_dataloader"]) // args.gradient_accumulation_steps)
        except TypeError:  # A stream has no length.
            length = 0
        step, epoch = state.global_step, int(state.epoch or 0)
        start = TrainingState(step, epoch, epoch_length=length, last_step=state.max_steps)
        own = getattr(args, "logging_dir", None) or os.getenv("TENSORBOARD_LOGGING_DIR")
        own = os.path.expanduser(own) if own else files.join(str(args.output_dir), "runs")
        log_dir = files.join(own, "-".join(filter(None, (FOLDER, state.trial_name))))
        scaler = getattr(parts.get("optimizer"), "scaler", None)
        watcher = self._watch(parts["model"], log_dir, scaler, start)
        self._losses = []
        self._ranks = args.world_size if getattr(args, "average_tokens_across_devices", 0) else 1
        if self._settings.loss is None:
            watcher.follow(parts["model"], self._hear_call)

    @guarded
    def on_step_end(
        self,
        watcher: TrainerWatcher,
        args: TrainingArguments,
        state: TrainerState,
        *_: object,
        **__: object,
    ) -> None:
        losses, self._losses = self._losses, []
        if losses:
            stacked = torch.stack(losses)
            watcher.log(loss=stacked.sum() * self._share if self._share else stacked.mean())
        watcher.reach(state.global_step)

    @guarded
    def on_log(
        self, watcher: TrainerWatcher, *_: object, logs: Mapping[str, float], **__: object
    ) -> None:
        if "loss" in logs:
            watcher.add_logs({"loss": logs["loss"]})

    @guarded
    def on_evaluate(
        self, watcher: TrainerWatcher, *_: object, metrics: Mapping[str, float], **__: object
    ) -> None:
        logs = {
            name.replace("eval_", "val_", 1): value
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS)
        }
        watcher.add_logs(logs, is_validation=True)

    @guarded
    def on_epoch_end(
        self,
        watcher: TrainerWatcher,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **_: object,
    ) -> None:
        watcher.finish_epoch({}, is_last=control.should_training_stop)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._end()

    def _hear_call(self, args: tuple, kwargs: dict[str, object], result: object) -> None:
        """The trainer shows callbacks only a running mean of the loss, every so many steps."""
        loss = result.get("loss") if isinstance(result, Mapping) else None
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            if self._watcher:
                self._watcher.show_graph(loss)
            self._losses.append(loss.detach().float().mean())
            self._share = 0 if kwargs.get("num_items_in_batch") is None else self._ranks
