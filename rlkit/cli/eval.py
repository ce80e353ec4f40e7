"""The eval command."""

import argparse
import os

import numpy as np

import rlkit
from rlkit.checks import InputError, check_int
from rlkit.cli.parser import Parser, find_modules_here, json_object, whole_number
from rlkit.envs.eval_env import env_like, has_id, with_env_args
from rlkit.envs.makers import env_for
from rlkit.envs.recipe import EnvRecipe
from rlkit.results.labels import counted
from rlkit.run.platforms import has_display
from rlkit.types import Policy


def add_snapshot_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="a run directory, or a snapshot such as DIR/best.pt")
    add("--env", metavar="ID", help="another env than the one it was trained on")
    text = "arguments of the env, over those of training if it is the same env; {} for none"
    add("--env-args", type=json_object, metavar="JSON", help=text)
    text = "default: as in training; on another env, that env's own"
    add("--max-path-length", type=whole_number, metavar="N", help=text)
    add("--seed", type=whole_number, metavar="N", default=0, help="default: 0")
    add("--trusted", action="store_true", help="open a user's own classes, which runs stored code")


def open_snapshot(args: argparse.Namespace) -> tuple[Policy, EnvRecipe, int | None]:
    """Load the policy that the flags name, and find its env and its time limit."""
    # This imports torch, which --help does not need.
    from rlkit.results.loading import own_time_limit, raw_actions_of

    if args.trusted:
        find_modules_here()
    policy = rlkit.load_policy(args.path, args.trusted)
    snapshot = rlkit.load_snapshot(args.path, args.trusted)
    stored = snapshot.get("env")
    if args.env is None and stored is None:
        raise InputError(f"{args.path} holds no env; name one with --env")
    limit = own_time_limit(snapshot)
    if args.env is None:
        env = with_env_args(rlkit.make_env(stored), args.env_args)
    elif isinstance(stored, EnvRecipe):
        env = env_like(stored, args.env, args.env_args)
        limit = limit if has_id(stored, args.env) else None
    else:
        env, limit = rlkit.make_env(args.env, **args.env_args or {}), None
        env = env if raw_actions_of(policy) is None else rlkit.normalize(env)
    return policy, env, limit if args.max_path_length is None else args.max_path_length


def run(parser: Parser, argv: list[str]) -> None:
    add_snapshot_arguments(parser)
    add = parser.add_argument
    add("--episodes", type=whole_number, metavar="N", help="default: 10; 100 games; 1 video")
    add("--stochastic", action="store_true", help="draw actions with noise, as in training")
    text = "who has a game's other seats: a run or a snapshot, self, or random (default with turns)"
    add("--opponent", metavar="DIR", help=text)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--video", metavar="FILE", help="film the episodes: an .mp4 or .gif file")
    shown.add_argument("--render", action="store_true", help="show the episodes in a window")
    shown.add_argument("--save-paths", metavar="ID", help="keep the episodes as a Minari dataset")
    args = parser.parse_args(argv)
    if args.render and not has_display() and "SDL_VIDEODRIVER" not in os.environ:
        raise InputError("--render needs a display; without one, use --video FILE")
    policy, env, limit = open_snapshot(args)
    usual = 1 if args.video is not None else 100 if env.takes_turns and not args.render else 10
    n = usual if args.episodes is None else args.episodes
    how = check_int("--episodes", n, limit="n_episodes"), not args.stochastic, args.seed
    is_saved = args.opponent not in (None, "random", "self")
    opponent = rlkit.load_policy(args.opponent, args.trusted) if is_saved else args.opponent
    if args.render:
        from rlkit.export.rendering import play  # imports torch, which --help does not need

        for index, episode in enumerate(play(policy, env, *how, limit, None, opponent)):
            total_reward, length = episode["returns"][0], episode["lengths"][0]
            print(f"episode {index}: return {total_reward:.6g} in {length} steps", flush=True)
        return
    if args.save_paths is not None:
        if opponent is not None:
            raise InputError("a dataset has one agent, so --save-paths takes no --opponent")
        result = _save_episodes(policy, env, args.save_paths, *how, limit)
    elif args.video is None:
        result = rlkit.evaluate(policy, env, *how, max_path_length=limit, opponent=opponent)
    else:
        result = rlkit.record_video(
            policy, env, args.video, *how, max_path_length=limit, opponent=opponent
        )
    returns, noise = result["returns"], "with" if args.stochastic else "without"
    are_trials = "first_episode_returns" in result
    played = counted(len(returns), "trial" if are_trials else "episode")
    print(
        f"{played} {noise} noise: return {returns.mean():.6g} "
        f"(std {returns.std():.6g}, min {returns.min():.6g}, max {returns.max():.6g}), "
        f"length {result['lengths'].mean():.6g}"
    )
    for name in dict.fromkeys(result.get("tasks", np.zeros(0)).tolist()):
        print(f"{name!r}: return {returns[result['tasks'] == name].mean():.6g}")
    if "seats" in result:
        print(f"Against {args.opponent or 'random'}: {_rates(result, slice(None))}")
        for seat in np.unique(result["seats"]):
            print(f"  as {env.agents[seat]}: {_rates(result, result['seats'] == seat)}")
    if are_trials:
        first, last = (result[f"{which}_episode_returns"].mean() for which in ("first", "last"))
        print(f"A trial's first episode: return {first:.6g}; its last: {last:.6g}")
    if args.video is not None:
        print(f"Wrote {args.video}")
    if args.save_paths is not None:
        print(f"Wrote the dataset {args.save_paths}, of {result['lengths'].sum():,} steps")


def _rates(result: dict[str, np.ndarray], games: slice | np.ndarray) -> str:
    return ", ".join(
        f"{key} {result[key][games].mean():.1%}" for key in ("wins", "draws", "losses")
    )


def _save_episodes(
    policy: Policy,
    env: EnvRecipe,
    dataset_id: str,
    n: int,
    deterministic: bool,
    seed: int,
    limit: int | None,
) -> dict[str, np.ndarray]:
    """Play n episodes into a new dataset, and give their `returns` and `lengths`."""
    # These import torch, which --help does not need.
    from rlkit.data.datasets import new_dataset_folder, save_paths
    from rlkit.samplers.evaluation import sample_episodes

    new_dataset_folder(dataset_id, env := env_for(policy, env))
    paths = sample_episodes(env, policy, n, limit, deterministic, seed)
    save_paths(paths, env, dataset_id)
    rewards = [path["rewards"] for path in paths]
    return {"returns": np.array([*map(np.sum, rewards)]), "lengths": np.array([*map(len, rewards)])}
