"""PyTorch modules, as the core meets them."""

from typing import NoReturn

from tb_layerstats.backends.torch.model.shadow import NotBuilt
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.examples import CallExamples
from tb_layerstats.backends.torch.probe.forward import ShadowProbe
from tb_layerstats.backends.torch.probe.task import TorchTask
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import CannotProbe, Writer
from tb_layerstats.faults import Faults
from tb_layerstats.memory import Memory
from tb_layerstats.storage.event_writer import EventWriter

NO_SNAPSHOTS = (
    "Snapshots and replay are for Keras models only. Leave snapshots=True out, and save "
    "checkpoints with torch.save."
)


class TorchNetwork(ModuleTree):
    """Implements `core.protocols.Network`."""

    framework = "torch"

    def read_examples(self, data: object, wanted: int, memory: Memory | None) -> CallExamples:
        return CallExamples.read(data, wanted, memory, [node.module for node in self.nodes()])

    def probe(
        self, root: TorchNode, examples: CallExamples, options: Options
    ) -> ShadowProbe | None:
        if obstacle := self.obstacle_to_probing():
            raise CannotProbe(obstacle)
        try:
            return ShadowProbe(self, root, examples, options)
        except NotBuilt:
            if self.has_run:
                raise
            return None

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

    def hold_if_used(self) -> bool:
        return False

    def set_aside(self, log_dir: str) -> str:
        return ""

    def release(self) -> None:
        pass

    def write_steps(self, events: object) -> None:
        pass

    def write(self, step: int, values: object) -> None:
        pass

    def close(self) -> None:
        pass

    write_after_closing = write
