"""`algo.learners`, with threads in the place of processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlkit.checks import InputError
from rlkit.run.learner_link import Link
from rlkit.run.learners import Learners


@pytest.fixture
def in_three(monkeypatch):
    """Calls a function in each of three learners, and gives the results by rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, all_learners = dist.HashStore(), [Learners(rank, 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        links = pool.map(lambda rank: Link(store, rank, 3), range(3))
        for learners, link in zip(all_learners, links, strict=True):
            learners.link = link
        yield lambda function: list(pool.map(function, all_learners))
        for learners in all_learners:
            learners.link.close()


def test_one_learner_gets_back_what_it_gives():
    learners, tensor = Learners(), torch.ones(2)
    assert learners.sum(tensor) is learners.mean(tensor, 5) is learners.broadcast(tensor) is tensor
    assert (learners.gather(1), learners.any(0), learners.share(4)) == ([1], False, range(4))


def test_the_shares_cover_the_total_once():
    shares = [Learners(rank, 3).share(8) for rank in range(3)]
    assert shares == [range(0, 2), range(2, 5), range(5, 8)]


def test_sums_means_and_decisions(in_three):
    def pool(learners):
        n = learners.rank
        with learners.alone():
            assert (learners.sum(n), learners.share(3)) == (n, range(3))
        return (
            learners.sum(n + 1),
            learners.mean([np.nan, 1.0, 5.0][n], rows=[0, 3, 1][n]),
            learners.sum(np.array([[n, 1]])).tolist(),
            learners.mean(torch.tensor([n, 4], dtype=torch.bfloat16)).tolist(),
            (learners.any(n == 2), learners.any(False)),
            learners.gather("x" * n),
            learners.broadcast(n + 7),
        )

    expected = 6, 2.0, [[3, 3]], [1.0, 4.0], (True, False), ["", "x", "xx"], 7
    assert in_three(pool) == [expected] * 3


@pytest.mark.parametrize("size", [5, 300_000])
def test_every_learner_gets_the_same_bits_and_keeps_its_own_tensor(in_three, size):
    parts, rows = torch.randn(3, size, 2).transpose(1, 2), [1, 2, 4]
    before = parts.clone()
    first, *others = in_three(lambda each: each.mean(parts[each.rank], rows[each.rank]))
    assert all(map(first.equal, others)) and parts.equal(before) and first.dtype == torch.float32
    assert np.allclose(first, np.average(parts, 0, rows), atol=1e-6)
    assert in_three(lambda each: each.traffic) == [(1, 8 * size)] * 3


def test_objects_of_very_different_sizes_are_gathered(in_three):
    objects = [b"", b"a" * 2_000_000, b"b" * 600_000]
    assert in_three(lambda each: each.gather(objects[each.rank]) == objects) == [True] * 3


def test_learners_that_pool_different_things_are_told_so(in_three):
    def pool(learners):
        with pytest.raises(InputError, match=r"out of step.*a sum of int64 \(\)"):
            learners.sum(1 if learners.rank else 1.0)

    in_three(pool)
