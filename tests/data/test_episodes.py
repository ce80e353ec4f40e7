"""Episode totals, against sums over whole episodes in plain Python."""

import numpy as np
import pytest

from rlkit import make_env
from rlkit.data.episodes import Episodes, EpisodeTracker
from tests.toy_envs import Walk


def path(env, first, rewards, ends=False, **infos):
    n = len(rewards)
    return {
        "observations": np.zeros((n, 1)),
        "rewards": np.array(rewards, float),
        "timesteps": np.arange(first, first + n),
        "terminals": np.arange(n) == (n - 1 if ends else -1),
        "env_infos": {key: np.array(values, float) for key, values in infos.items()},
        "env_index": env,
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_totals_do_not_depend_on_where_batches_cut_the_episodes(seed):
    rng, expected, queues = np.random.default_rng(seed), [], [[], [], []]
    for env, queue in enumerate(queues):
        for _ in range(6):
            rewards = rng.normal(size=rng.integers(1, 9)).tolist()
            discounted = sum(reward * 0.9**t for t, reward in enumerate(rewards))
            expected.append((env, len(rewards), sum(rewards), discounted, 2 * sum(rewards)))
            edges = sorted({0, len(rewards), *rng.integers(len(rewards), size=2).tolist()})
            for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                part = rewards[start:stop]
                queue.append(
                    path(env, start, part, stop == len(rewards), cost=np.multiply(part, 2))
                )
    tracker, batches, env = EpisodeTracker(), [], make_env(Walk)
    while any(queues):
        paths = [queue.pop(0) for queue in queues for _ in range(min(len(queue), rng.integers(5)))]
        batches.append(tracker.add(paths, 0.9, env))
    found = [
        (e["env_index"], e["length"], e["return"], e["discounted_return"], e["info_sums"]["cost"])
        for e in Episodes.join(batches).in_env_order()
    ]
    np.testing.assert_allclose(found, expected)


def test_an_episode_with_a_missing_part_is_left_out():
    tracker, env = EpisodeTracker(), make_env(Walk)
    assert not tracker.add([path(0, 0, [1, 1]), path(1, 0, [1])], 1, env)
    (episode,) = tracker.add([path(0, 3, [1], ends=True), path(1, 1, [2], ends=True)], 1, env)
    assert (episode["env_index"], episode["return"]) == (1, 3)


def test_success_counts_at_any_step_and_is_success_at_the_last_that_reports_it():
    def succeeded(key, *parts):
        tracker, env = EpisodeTracker(), make_env(Walk)
        tracker.add([path(0, 0, [0, 0], **{key: parts[0]})], 1, env)
        return tracker.add([path(0, 2, [0, 0], True, **{key: parts[1]})], 1, env)[0]["success"]

    assert succeeded("success", [0, 1], [0, 0]) and not succeeded("success", [0, np.nan], [0, 0])
    assert not succeeded("is_success", [1, 1], [1, 0])
    assert succeeded("is_success", [0, 1], [np.nan, np.nan])
