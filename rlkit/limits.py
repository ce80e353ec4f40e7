"""The largest sizes that rlkit takes. Each is far above real use, and catches a slip of the hand.

`check_int` looks an argument up here by its name. A number that is not listed only says how long
something goes on, or when, and costs no memory.
"""

_GROUPS = {
    2_000: "n_parallel",
    10_000: "n_jobs frame_stack num_grad_updates steps layers conv_filter_sizes conv_strides "
    "conv_pads n_models",
    100_000: "n_envs meta_batch_size n_tasks paths_per_task hidden_sizes hidden_dim conv_filters "
    "n_step runs",
    1_000_000: "n_paths n_episodes eval_episodes episodes updates_per_itr batches_per_itr "
    "updates_per_step n_epochs baseline_prefits cg_iters max_backtracks smooth last "
    "episodes_per_trial n_arms",
    100_000_000: "batch_size imagined_batch_size replay_capacity capacity drawn_steps columns",
    500_000_000: "weights",
    2**40: "bytes",
}
LIMITS = {name: limit for limit, names in _GROUPS.items() for name in names.split()}
