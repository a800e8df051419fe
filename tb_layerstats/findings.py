"""Tells the user, when training ends, what looks wrong."""

from tb_layerstats.diagnosis import diagnose_history, format_findings
from tb_layerstats.faults import Faults
from tb_layerstats.record.logdir import load_folder


def print_findings(directory: str, run: str, faults: Faults, said: set[tuple[str, str]]) -> None:
    """Reads the run back, so that training holds no records. `said` keeps a finding to once."""
    with faults.guard("the diagnosis"):
        history = load_folder(directory)
        history.run = run
        new = [
            found for found in diagnose_history(history) if (found.rule, found.layer) not in said
        ]
        said.update((found.rule, found.layer) for found in new)
        if new:
            print(f"\ntb_layerstats:\n{format_findings(new)}", flush=True)
