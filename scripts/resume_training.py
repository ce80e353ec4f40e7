"""Go on with a run, as `rlkit resume` does."""

import sys

from rlkit.cli.main import main

sys.exit(main(["resume", *sys.argv[1:]]))
