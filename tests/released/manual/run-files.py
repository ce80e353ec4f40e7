from rlkit import evaluate, load_policy, load_snapshot, save_policy, train

run_dir = train("trpo", "CartPole-v1", n_itr=1, n_parallel=1)
policy = load_policy(run_dir)
snapshot = load_snapshot(run_dir / "params.pt")
print(snapshot["itr"], evaluate(policy, snapshot["env"])["returns"].mean())
save_policy(policy, "policy.pt")
