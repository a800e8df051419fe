import signal

import pytest

from tests.support import start_python

PROGRAM = """
import collections, sys
from tb_layerstats.exiting import at_exit
at_exit(lambda: print(collections.namedtuple("Made", "late").__name__))
{}
"""


@pytest.mark.parametrize(
    "end, status",
    [("raise KeyboardInterrupt", -signal.SIGINT), ("1 / 0", 1), ("sys.exit(3)", 3), ("", 0)],
)
def test_work_at_exit_leaves_the_status_as_it_is(end, status):
    with start_python("-c", PROGRAM.format(end)) as process:
        assert process.communicate(timeout=60)[0] == "Made\n"
    assert process.returncode == status
