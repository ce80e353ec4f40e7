"""The tabular logger, with rllab's functions."""

from rlkit.logger.saving import (
    get_snapshot_dir,
    get_snapshot_gap,
    get_snapshot_mode,
    save_itr_params,
    set_snapshot_dir,
    set_snapshot_gap,
    set_snapshot_mode,
)
from rlkit.logger.table import (
    add_tabular_output,
    dump_tabular,
    pop_tabular_prefix,
    push_tabular_prefix,
    record_mean,
    record_tabular,
    record_tabular_misc_stat,
    remove_tabular_output,
    tabular_prefix,
)
from rlkit.logger.tensorboard import add_tensorboard_output, remove_tensorboard_output
from rlkit.logger.text import (
    add_text_output,
    log,
    pop_prefix,
    prefix,
    push_prefix,
    remove_text_output,
)

__all__ = [
    "add_tabular_output",
    "add_tensorboard_output",
    "add_text_output",
    "dump_tabular",
    "get_snapshot_dir",
    "get_snapshot_gap",
    "get_snapshot_mode",
    "log",
    "pop_prefix",
    "pop_tabular_prefix",
    "prefix",
    "push_prefix",
    "push_tabular_prefix",
    "record_mean",
    "record_tabular",
    "record_tabular_misc_stat",
    "remove_tabular_output",
    "remove_tensorboard_output",
    "remove_text_output",
    "save_itr_params",
    "set_snapshot_dir",
    "set_snapshot_gap",
    "set_snapshot_mode",
    "tabular_prefix",
]
