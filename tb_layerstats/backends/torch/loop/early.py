"""Shows the core what the loop's first steps prove, ahead of the first usual measurement."""

from tb_layerstats.backends.torch.loop.audit import LoopAudit
from tb_layerstats.backends.torch.loop.events import Listener
from tb_layerstats.backends.torch.loop.targets import TargetListener
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.task.targets.summary import FIRST_BATCHES

_LAST_STEP = 24
"""After it, the first usual measurement is near."""


class EarlySigns(Listener):
    """It waits for no device, so on a GPU the targets are audited once their copies have come."""

    part = LoopAudit.part

    def __init__(
        self, training: TrainingRun, tree: ModuleTree, audit: LoopAudit, targets: TargetListener
    ) -> None:
        self._training, self._tree, self._audit, self._targets = training, tree, audit, targets
        self._steps = 0
        self._has_looked = self._has_shown_stale = False

    def on_step_end(self, count: int, losses: object) -> None:
        self._steps += count

    def on_step_begin(self, steps_done: int) -> None:
        if self._steps < FIRST_BATCHES:
            return
        loop, is_first = self._audit.first_faults(), not self._has_looked
        if is_first:
            self._targets.send({weight.tensor.device for weight in self._tree.weights()})
        is_new = bool(loop.stale_updates) and not self._has_shown_stale
        with self._targets.arriving() as audits:
            if audits or is_new or (is_first and loop.eval_layer):
                self._training.on_early_signs(loop, audits)
        self._has_looked, self._has_shown_stale = True, bool(loop.stale_updates)
        if self._steps >= _LAST_STEP:
            self.leave()
