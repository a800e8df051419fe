"""`python -m tb_layerstats` is the `tb-layerstats` command."""

import sys

from tb_layerstats.cli import main

if __name__ == "__main__":
    sys.exit(main())
