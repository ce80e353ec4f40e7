"""TRPO on Hopper, with evaluation. Run it again after an interruption, and it goes on."""

from rlkit import TRPO, GaussianMLPPolicy, MLPBaseline, make_env, run_experiment


def experiment(variant):
    env = make_env("Hopper-v5")
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64), init_std=0.6, normalize_obs=True)
    TRPO(
        env,
        policy,
        MLPBaseline(env.spec),
        n_itr=variant["n_itr"],
        batch_size=2048,
        whole_paths=False,
        gae_lambda=0.95,
        optimizer_args={"reg_coeff": 0.1},
        eval_interval=25,
        log_infos=["reward_forward"],
    ).train()


run_experiment(experiment, {"n_itr": 500}, "hopper", "trpo", seed=1, n_parallel=2, resume=True)
