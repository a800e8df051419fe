"""Finds validation among the evaluations that come between two steps.

The calls that count are those of training's loss, under `no_grad` or after `eval()`: the module in
`loss=`, the function that is all of training's loss, or the loss that the model returns. If
training uses none of PyTorch's losses, a cross-entropy counts. A loss that sums is divided as
training's is: by nothing, by the examples or by the terms.

A pass ends where the calls come from another line, or from another round of a loop around the loop
of batches. It is taken for training's examples if, by its first batches, it shares over half of its
inputs or of training's bit for bit, or a far larger part than another pass does.

There is no `val_loss` if training multiplies the function by a constant, a call of the model has
several losses, two passes take turns, there are over six passes, one loop makes over two on other
examples, or a sum is divided by something else.
"""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from tb_layerstats.backends.torch.loop import call_sites
from tb_layerstats.backends.torch.loop.calls import ModelCalls, first_input
from tb_layerstats.backends.torch.loop.capture import Capture
from tb_layerstats.backends.torch.loop.evaluation import EvaluationPass, Fingerprints
from tb_layerstats.backends.torch.loop.events import BackwardPass, Listener, LossResult, Update
from tb_layerstats.backends.torch.loop.reduction import Reduction
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.ranks.mean import OverRanks
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.scalars import held
from tb_layerstats.core.calls import Head
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.task.data import DataSample
from tb_layerstats.task.study import TaskStudy

_MOST_PASSES = 6
"""More than this between two steps are not passes over sets of data."""
_MOST_ROUNDS = 2
"""A loop with more rounds on other examples may be the loop of batches, with another inside it."""
_FIRST_PASSES = 8


class ValidationPasses(Listener):
    """Validation is the last pass that is not backpropagated, and that has other examples.

    Its loss goes to the step that it follows. It is over when training turns out to have gone on.
    """

    part = "following the validation"

    def __init__(
        self,
        training: TrainingRun,
        instrument: Instrument[TorchNetwork],
        study: TaskStudy,
        writer: Writer,
        ranks: Ranks,
        calls: ModelCalls,
        capture: Capture,
        has_trainer: bool,
    ) -> None:
        """A trainer says when it has validated, and gives the loss itself."""
        self._training, self._instrument, self._study = training, instrument, study
        self._writer, self._ranks, self._calls, self._capture = writer, ranks, calls, capture
        self._has_trainer = has_trainer
        self._trained = Fingerprints()
        self._latest_batch: Callable[[], torch.Tensor | None] = lambda: None
        self.training_loops: set[call_sites.Loop] = set()
        self._backwards = 0
        self.reduction = Reduction()
        self._passes: dict[tuple, EvaluationPass] = {}
        self._inputs: list[torch.Tensor | None] = []
        """The inputs of the latest evaluation, until a loss has scored it."""
        self._results: list[weakref.ref[torch.Tensor]] = []
        self._has_stepped = self._is_in_step = self._is_in_doubt = False

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        self.report()
        self._is_in_step = True
        if node.name == self._calls.first and (inputs := first_input(args, kwargs)) is not None:
            self._trained.add(inputs)
            self._latest_batch = weakref.ref(inputs)

    def on_loss_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        self.reduction.note_call(loss, arguments, result, not self._has_stepped)

    def on_backward(self) -> None:
        self.report()
        self._is_in_step = True

    def on_pass(self, backward: BackwardPass) -> None:
        if backward.reached and not self._has_stepped:
            self.reduction.note_first_pass(backward)
        if backward.reached and self._backwards < _FIRST_PASSES:
            self._backwards += 1
            self.training_loops |= call_sites.present_loops()
        self.ignore(Listener.on_pass, when=self._has_stepped and self._backwards == _FIRST_PASSES)

    def before_update(self, update: Update) -> None:
        self.report()

    def on_step_end(self, count: int, losses: object) -> None:
        self._has_stepped, self._is_in_step = True, False
        self.report()

    def on_evaluation(self, inputs: torch.Tensor | None) -> None:
        if self._has_trainer and self._has_stepped and (present := self._pass_at(())):
            present.add_inputs(inputs)
        self._inputs = [inputs]

    def after_evaluation(self, results: list[torch.Tensor]) -> None:
        self._results = [*map(weakref.ref, results)]

    def on_evaluation_loss(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        inputs, self._inputs = self._inputs, []
        if not self._has_stepped or not (inputs or self._passes or self._is_unheard_evaluation()):
            return  # The loss was of some other model, or of training's own outputs.
        site = () if self._has_trainer else call_sites.present_pass(self.training_loops)
        if not inputs and self._scores_another_model(site):
            return
        # Several losses of one call may be of several heads, or of several sets of nodes.
        self._is_in_doubt |= bool(self._calls.first and not inputs)
        if not (present := self._pass_at(site)):
            return
        if inputs and not self._has_trainer:
            present.add_inputs(inputs[0])
        scores = next((each for each in (*arguments[:1], *inputs) if each is not None), None)
        size = len(scores) if scores is not None and scores.ndim else 1
        if reduced := self.reduction.reduce(loss, arguments, result.value.float(), size):
            present.add_loss(result, *reduced)
        if loss is not None and len(arguments) > 1:
            present.add_scores(loss, *arguments[:2])

    def end(self, is_validation: bool = False) -> dict[str, object]:
        """Ends the evaluations, and returns validation's logs for the caller to add.

        `is_validation` is a trainer's word for what has just run.
        """
        sites, passes = list(self._passes), list(self._passes.values())
        self._passes, self._inputs = {}, []
        is_clear, self._is_in_doubt = not self._is_in_doubt, False
        if self._has_trainer:
            ended = passes[-1] if passes and is_validation else None
        else:
            ended = self._validation_among(sites, passes) if is_clear else None
        if ended and ended.sample:
            ended.sample.close(is_whole=True)
            self._study.validation = ended.sample
        if not (ended and ended.results and is_clear):
            return {}
        if ended.curves:
            self._training.on_validation_end(ended.curves, self._writer)
        if self._has_trainer and self._instrument.network.loss is None:
            return {}
        loss = held(ended.loss)
        if self._ranks.all_are_watching:  # Many loops validate on the first rank only.
            topic = "validation", self._ranks.now()
            loss = np.asarray(
                OverRanks(self._ranks, topic, loss, float(ended.count), stands_alone=True)
            )
        return {"val_loss": loss}

    def report(self) -> None:
        self._inputs = []
        if self._passes and (logs := self.end()):
            self._training.on_logs(logs)

    def _is_unheard_evaluation(self) -> bool:
        """Inside a compiled graph, only the mode shows what the model's calls are for."""
        models = self._instrument.network.models.values()
        return self._calls.first is None and not any(model.training for model in models)

    def _scores_another_model(self, site: tuple) -> bool:
        """The code of an earlier pass runs again without the model, as for its moving average."""
        is_again = site not in self._passes and any(site[:1] == each[:1] for each in self._passes)
        is_over = not any(result() is not None for result in self._results)
        return is_again and is_over and self._calls.first is not None

    def _validation_among(
        self, sites: list[tuple], passes: list[EvaluationPass]
    ) -> EvaluationPass | None:
        """Only the first examples are known, so a part of a large training set shares but few."""
        others = [
            (site, each)
            for site, each in zip(sites, passes, strict=True)
            if self._has_other_examples(each)
            and not any(each.examples.is_closer_to(self._trained, p.examples) for p in passes)
        ]
        if not others:
            return None
        last_site, last = others[-1]
        rounds = sum(call_sites.are_rounds(site, last_site) for site, _ in others)
        return None if rounds > _MOST_ROUNDS or last.is_blend(self._trained) else last

    def _has_other_examples(self, each: EvaluationPass) -> bool:
        latest = Fingerprints()  # Some loops score the step's batch again after the update.
        latest.add(self._latest_batch())
        known = self._trained, latest
        is_training = each.is_trained_on or each.examples.covers(self._trained)
        return not is_training and not any(map(each.examples.mostly_shared_with, known))

    def _pass_at(self, site: tuple) -> EvaluationPass | None:
        if site not in self._passes and len(self._passes) < _MOST_PASSES:
            is_recorded = not self._is_in_step and self._training.on_validation_begin()
            # One rank sees only its share of the examples.
            head = self._scored_head() if is_recorded and not self._ranks.all_are_watching else None
            source, sample = self._study.source, None
            if not self._study.validation.is_closed and len(self._instrument.network.models) == 1:
                sample = DataSample(source.copy, source.read)
            self._passes[site] = EvaluationPass(head, self._instrument.network.reducer, sample)
        # Calls that take turns between two places belong to no single pass.
        self._is_in_doubt |= site != next(reversed(self._passes))
        return None if self._is_in_doubt and not self._has_trainer else self._passes[site]

    def _scored_head(self) -> Head | None:
        """The output that the calls of the loss score, if there can be no doubt."""
        probes = self._instrument.probes
        self._capture.stop()
        probes.try_to_prepare(self._training.faults)
        found = [head for probe in probes.ready for head in probe.heads]
        is_clear = len(found) == 1 and self._capture.one_loss_a_call
        selects = self._instrument.network.selection.selects
        return found[0] if is_clear and selects(*found[0].output.key) else None
