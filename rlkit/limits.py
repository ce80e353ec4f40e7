"""The largest sizes that rlkit takes. Each is far above real use, and catches a slip of the hand.

An argument that is listed here has its limit checked by `check_int`. A number that is not listed
only says how long something goes on, or when, and costs no memory.
"""

LIMITS = {
    # Processes
    "n_parallel": 2_000,
    "n_learners": 2_000,
    "n_jobs": 10_000,
    "runs": 100_000,  # of a sweep
    "n_trials": 100_000,
    "n_best": 100_000,
    "n_seeds": 100,
    "n_final_seeds": 100,
    # Sampling
    "n_envs": 100_000,
    "batch_size": 100_000_000,
    "n_paths": 1_000_000,
    "n_episodes": 1_000_000,
    "eval_episodes": 1_000_000,
    "columns": 100_000_000,  # of a flat space
    "bytes": 2**40,  # of a batch or a replay buffer
    # Envs and tasks
    "frame_stack": 10_000,
    "n_arms": 1_000_000,
    "episodes_per_trial": 1_000_000,
    "n_tasks": 100_000,
    "meta_batch_size": 100_000,
    "paths_per_task": 100_000,
    # Networks
    "layers": 10_000,
    "weights": 500_000_000,
    "hidden_sizes": 100_000,
    "hidden_dim": 100_000,
    "conv_filters": 100_000,
    "conv_filter_sizes": 10_000,
    "conv_strides": 10_000,
    "conv_pads": 10_000,
    "n_models": 10_000,
    # Updates
    "updates_per_itr": 1_000_000,
    "batches_per_itr": 1_000_000,
    "updates_per_step": 1_000_000,
    "n_epochs": 1_000_000,
    "baseline_prefits": 1_000_000,
    "cg_iters": 1_000_000,
    "max_backtracks": 1_000_000,
    "num_grad_updates": 10_000,
    "imagined_batch_size": 100_000_000,
    # Replay
    "capacity": 100_000_000,
    "replay_capacity": 100_000_000,
    "drawn_steps": 100_000_000,  # of one minibatch
    "n_step": 100_000,
    # Plots and tables
    "smooth": 1_000_000,
    "last": 1_000_000,
}
