"""The callback for the trainer of Transformers."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tb_layerstats.backends.torch import making
from tb_layerstats.backends.torch.trainers.common import (
    FOLDER,
    TrainerWatcher,
    WatchingCallback,
    guarded,
)
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.lines import Line, user_line
from tb_layerstats.storage import files
from tb_layerstats.task.sources import Site
from tb_layerstats.task.summary import Recipe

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

    trainer_line: Line | None = None
    """Where the trainer is made, and so is given its data."""

    def on_init_end(self, *_: object, **__: object) -> None:
        self.trainer_line = user_line()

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
        recipe = Recipe("transformers", is_known=True, clips=(args.max_grad_norm or 0) > 0)
        watcher = self._watch(parts["model"], log_dir, scaler, start, recipe)
        watcher.note_line(Site.SETTINGS, making.line_at(Site.MADE, args))
        for site in Site.DATA, Site.VALIDATION:
            watcher.note_line(site, self.trainer_line)

    @guarded
    def on_step_end(
        self,
        watcher: TrainerWatcher,
        args: TrainingArguments,
        state: TrainerState,
        *_: object,
        **__: object,
    ) -> None:
        watcher.reach(state.global_step)

    @guarded
    def on_evaluate(
        self, watcher: TrainerWatcher, *_: object, metrics: Mapping[str, float], **__: object
    ) -> None:
        logs = {
            name.replace("eval_", "val_", 1): value
            for name, value in metrics.items()
            if name.startswith("eval_") and not name.endswith(_TIMINGS)
        }
        watcher.end_validation(logs)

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
