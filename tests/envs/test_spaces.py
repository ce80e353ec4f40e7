import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import EnvSpec, make_env
from tests.toy_envs import SPACES


def flat(space):
    return EnvSpec(space, space).observation_space


@pytest.mark.parametrize("name", SPACES)
def test_flattening_agrees_with_gymnasium_and_can_be_undone(name):
    space, view = SPACES[name], flat(SPACES[name])
    space.seed(0)
    values = [space.sample() for _ in range(20)]
    flats = view.flatten_n(values)
    assert flats.dtype == np.float32 and view.flat_dim == spaces.flatdim(space)
    assert np.allclose(flats, [spaces.flatten(space, value) for value in values])
    assert np.array_equal(view.flatten_n(view.unflatten_n(flats)), flats)
    assert isinstance(view, type(space)) and view == space


def test_discrete_start_is_the_first_column():
    assert flat(spaces.Discrete(3, start=5)).flatten(5).tolist() == [1, 0, 0]


def test_blackjack_has_45_inputs():
    assert make_env("Blackjack-v1").spec.observation_space.flat_dim == 45


def test_dict_follows_the_space_order_not_the_value_order():
    view = flat(spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Box(0, 9, (1,)))]))
    assert view.flatten({"a": [7], "z": 1}).tolist() == [0, 1, 7]
    assert view.flatten({"z": 1, "a": [7]}).tolist() == [0, 1, 7]


def test_images_stay_uint8():
    image = spaces.Box(0, 255, (4, 4, 3), np.uint8)
    assert flat(image).flatten(image.sample()).dtype == np.uint8


def test_tensors_are_split_and_keep_gradients():
    x = torch.arange(28.0).reshape(2, 14).requires_grad_()
    parts = flat(SPACES["nested"]).unflatten(x)
    assert parts["z"][1][0].tolist() == [[2, 3], [4, 5]]
    assert parts["a"]["c"].shape == (2, 5) and parts["a"]["c"].requires_grad


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Discrete(3), -1),
        (spaces.Discrete(3), 1.5),
        (spaces.MultiDiscrete([2, 2]), [0, 2]),
        (spaces.MultiBinary(2), [0, 2]),
        (spaces.Box(0, 1, (3,)), 0.5),
        (spaces.Box(0, 1, (1,)), None),
        (spaces.Dict({"a": spaces.Discrete(2)}), {"b": 0}),
    ],
)
def test_a_value_of_another_space_is_refused(space, value):
    with pytest.raises(ValueError, match=r"does not fit|missing"):
        flat(space).flatten(value)


def test_a_space_without_a_flat_form_is_refused():
    with pytest.raises(ValueError, match="cannot be flattened"):
        flat(spaces.Sequence(spaces.Discrete(2)))
