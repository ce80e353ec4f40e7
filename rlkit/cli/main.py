"""The entry point. A command's module is imported only when it runs."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from rlkit import __version__
from rlkit.checks import InputError, printable_lines
from rlkit.cli.parser import Parser
from rlkit.run.platforms import escape_unencodable_output

COMMANDS = {
    "train": "train an algorithm on an env, with presets",
    "resume": "go on with a run from its newest snapshot",
    "sweep": "train a grid of settings and seeds",
    "tune": "search ranges of settings for the best",
    "eval": "measure a saved policy's return",
    "adapt": "measure how fast a saved policy adapts to new tasks",
    "plot": "draw learning curves",
    "compare": "print a table of results",
    "report": "write one HTML page for exploring runs",
    "export": "write a saved policy as an ONNX file",
}


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="rlkit",
        usage="rlkit COMMAND ...",
        description=f"commands:\n{listing}",
        epilog="`rlkit COMMAND --help` describes a command. Try: rlkit train trpo CartPole-v1",
    )
    parser.add_argument("--version", action="version", version=f"rlkit {__version__}")
    parser.add_argument(
        "command", nargs="?", choices=COMMANDS, help=argparse.SUPPRESS, metavar="COMMAND"
    )
    argv = sys.argv[1:] if argv is None else list(argv)
    escape_unencodable_output()
    original_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: printable_lines(
        f"rlkit: warning: {message}\n"
    )
    try:
        command = parser.parse_args(argv[:1]).command
        if command is None:
            parser.print_help()
            return 2
        command_parser = Parser(
            prog=f"rlkit {command}", description=COMMANDS[command].capitalize() + "."
        )
        importlib.import_module(f"rlkit.cli.{command}").run(command_parser, argv[1:])
    except BrokenPipeError:  # the reader, such as `head`, has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError, MemoryError) as error:
        message = printable_lines(str(error) or "there is not enough memory")
        print("rlkit: error:", *message.split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("rlkit: interrupted", file=sys.stderr)
        return 130
    except SystemExit as ending:
        if not (isinstance(ending.code, int) and ending.code):
            raise
        return ending.code  # of a failed sweep, or of SIGTERM
    finally:
        warnings.formatwarning = original_format
    return 0
