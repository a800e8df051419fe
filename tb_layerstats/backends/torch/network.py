"""PyTorch modules, as the core meets them."""

from typing import NoReturn

from tb_layerstats.backends.torch.model.tree import ModuleTree, has_weights
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.examples import CallExamples
from tb_layerstats.backends.torch.probe.forward import HookProbe
from tb_layerstats.backends.torch.probe.task import TorchTask
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Writer
from tb_layerstats.faults import Faults
from tb_layerstats.storage.event_writer import EventWriter

NO_SNAPSHOTS = (
    "Snapshots and replay are for Keras models only. Leave snapshots=True out, and save "
    "checkpoints with torch.save."
)


class TorchNetwork(ModuleTree):
    """Implements `core.protocols.Network`."""

    framework = "torch"

    def read_examples(self, data: object, wanted: int) -> CallExamples:
        return CallExamples.read(data, wanted)

    def probe(self, root: TorchNode, examples: CallExamples, options: Options) -> HookProbe | None:
        is_ready = has_weights(root.module) and not self.obstacle_to_probing()
        return HookProbe(self, root, examples, options) if is_ready else None

    def task(self) -> TorchTask:
        return TorchTask(self)

    def writer(self, directory: str, faults: Faults) -> Writer:
        return _Silence() if self.rank else EventWriter(directory, faults)

    def snapshots(self, log_dir: str, faults: Faults, expected: int) -> NoReturn:
        raise ValueError(NO_SNAPSHOTS)


class _Silence:
    """The writer of every rank but the first."""

    directory = ""

    def open_or_explain(self) -> None:
        pass

    def write(self, step: int, values: object) -> None:
        pass

    def write_steps(self, values: object) -> None:
        pass

    def close(self) -> None:
        pass
