"""`watch`: the one line for a PyTorch training loop."""

import os
from typing import TYPE_CHECKING, Any

from tb_layerstats.recorder import Recorder

if TYPE_CHECKING:
    import torch


def watch(
    model: "torch.nn.Module | dict[str, torch.nn.Module]",
    log_dir: str | os.PathLike[str],
    *,
    loss: "torch.nn.Module | None" = None,
    optimizer: "torch.optim.Optimizer | None" = None,
    scaler: "torch.amp.GradScaler | None" = None,
    **keywords: Any,
) -> Recorder:
    """Records what every layer of a PyTorch model does. The training loop stays as it is.

    ```python
    recorder = ls.watch(model, "runs/a", loss=criterion)
    ```

    Args:
        model: A module, plain, compiled or distributed; or a dict that names several.
        log_dir: The run's directory.
        loss: The loss module. Its calls show the targets and each step's loss, and those under
            `no_grad` are validation. For any other loss, call `recorder.log(loss=value)`.
        optimizer: The one whose updates are the steps. By default, the first to update the model.
        scaler: The `GradScaler`. Under float16, gradient statistics are absent without it.
        **keywords: Those of `Recorder`. `data=` is a tensor, (x, y), a dict of keyword inputs, a
            `Dataset`, or an iterable of such batches; by default, training's first batches.

    Returns:
        A `Recorder` that counts steps by itself. It closes by `with`, by `close()` or at exit.
    """
    # This module has to load where PyTorch is not installed, for `help` and `import *`.
    from tb_layerstats.backends.torch.loop.arguments import check_arguments
    from tb_layerstats.backends.torch.loop.watcher import Watcher

    check_arguments(loss, optimizer, scaler, keywords)
    return Watcher(model, log_dir, loss, optimizer, scaler, **keywords)
