"""Watch a saved policy in a window: `rlkit eval --render`, under rllab's name."""

import sys

from rlkit.cli.main import main

sys.exit(main(["eval", "--render", *sys.argv[1:]]))
