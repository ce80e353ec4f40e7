"""Watch a saved policy, one episode after another."""

import argparse
import sys

from rlkit import load_policy, load_snapshot, make_env, rollout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="a run directory or a snapshot")
parser.add_argument("--episodes", type=int, default=5)
parser.add_argument("--max-path-length", type=int)
parser.add_argument("--stochastic", action="store_true", help="draw actions with noise")
parser.add_argument("--no-render", action="store_true", help="only print the returns")
parser.add_argument("--trusted", action="store_true", help="open a user's own classes")
args = parser.parse_args()

try:
    policy = load_policy(args.path, args.trusted)
    snapshot = load_snapshot(args.path, args.trusted)
    env = make_env(snapshot.get("env"), **({} if args.no_render else {"render_mode": "human"}))
    limit = args.max_path_length or snapshot.get("max_path_length")
    for episode in range(args.episodes):
        rewards = rollout(env, policy, limit, deterministic=not args.stochastic)["rewards"]
        print(f"episode {episode}: return {rewards.sum():.6g} in {len(rewards)} steps")
except (OSError, ValueError) as error:
    print(f"sim_policy: error: {error}", file=sys.stderr)
    sys.exit(2)
