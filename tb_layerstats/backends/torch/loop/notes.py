"""What a watcher says, in its record and as a warning, about what is absent."""

from tb_layerstats.faults import Faults

NO_UPDATES = (
    "No optimizer has updated this model's parameters, so gradient statistics are absent. An "
    "engine that updates copies of its own, as DeepSpeed does, cannot be followed."
)
MAYBE_SCALED = (
    "Gradient statistics are absent, since a loss under float16 may be scaled, and no GradScaler "
    "was seen. If it is not scaled, pass scaler=torch.amp.GradScaler(enabled=False) to ls.watch()."
)
NOT_AVERAGED = (
    "Gradient statistics are absent, since it is unknown when they are averaged over the ranks. "
    "They are recorded under DistributedDataParallel and fully_shard."
)
NO_LOSS = (
    "The loss is absent: no backward pass from a single, unscaled number was seen. Call "
    "log(loss=value) in each step, on the recorder that ls.watch(model, log_dir) returns."
)
NO_CALLS = (
    "Activations are absent: no call of the model was seen, as inside a compiled graph. Check a "
    "few steps with the environment variable TORCH_COMPILE_DISABLE=1, give ls.watch() or ls.auto() "
    "examples as data=, or watch what torch.compile returns."
)
ALONE = "The loss is the first rank's own. For the mean over all ranks, call watch() on each."
COPYING_FAILED = "Gradient statistics are absent: copying a gradient failed."
SHARDED_LATER = "the model was sharded after watch(), so nothing is recorded. Watch it afterwards."


class Notes:
    """The sentences that each later record carries."""

    def __init__(self, faults: Faults, warns: bool) -> None:
        self.sentences: list[str] = []
        self._faults, self._warns = faults, warns

    def add(self, sentence: str, warns: bool = True) -> None:
        if sentence not in self.sentences:
            self.sentences.append(sentence)
        if warns and self._warns:
            self._faults.warn(sentence)

    def withdraw(self, sentence: str) -> None:
        if sentence in self.sentences:
            self.sentences.remove(sentence)
