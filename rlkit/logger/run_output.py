"""Pointing the logger at a run's directory."""

import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from rlkit.checks import InputError, printable
from rlkit.logger.progress import Progress
from rlkit.logger.saving import save_last_params
from rlkit.logger.state import State, states
from rlkit.logger.tensorboard import TensorBoardOutput
from rlkit.logger.text import log, release_held_lines, write_to_files
from rlkit.run.directory import DEBUG_LOG, RunDirectory, is_interruption, is_pruning


@contextmanager
def logging_to(run: RunDirectory, name: str, mode: str, gap: int) -> Iterator[None]:
    """Send the block's rows, lines and snapshots to the run's directory.

    debug.log gets its lines only once the run starts, so that a refusal changes no file.
    """
    run.on_start.append(release_held_lines)
    outer, progress = states[-1], Progress(run)
    states.append(
        State(
            console=outer.console,
            prefixes=[*outer.prefixes, f"[{name}] "],
            text_outputs=[*outer.text_outputs, run.path / DEBUG_LOG],
            held_lines={run.path / DEBUG_LOG: []},
            tabular_outputs=outer.tabular_outputs | {progress.view.path: progress},
            snapshot_dir=run.path,
            snapshot_mode=mode,
            snapshot_gap=gap,
        )
    )
    try:
        with closing(progress):
            yield
            save_last_params()
    except Exception as error:
        with suppress(OSError):
            if is_pruning(error):
                log(f"Pruned: {error}".removesuffix(": "))
            else:
                write_to_files(traceback.format_exc())
            if not isinstance(error, InputError):
                release_held_lines()
        raise
    except BaseException as error:
        with suppress(OSError):
            release_held_lines()
            if is_interruption(error):
                log(message := f"Interrupted. {run.way_on()}")
                error.add_note(printable(message))  # a traceback would push it off the screen
        raise
    finally:
        for key, output in states.pop().tabular_outputs.items():
            if isinstance(output, TensorBoardOutput) and key not in outer.tabular_outputs:
                with suppress(OSError):  # the row that could not be written has raised it already
                    output.close()
