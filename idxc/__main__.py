"""`python -m idxc` is the `idxc` command."""

import sys

from idxc.cli import main

if __name__ == "__main__":
    sys.exit(main())
