"""Minari's datasets as paths, and paths as Minari's datasets.

An episode there has one more observation than steps, and its values are in the env's own form:
nested, not one-hot, and in the units that the env has without `normalize`.
"""

import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path as Folder
from typing import Any
from urllib.parse import unquote

import gymnasium
import numpy as np
from gymnasium.envs.registration import parse_env_id

from rlkit.arrays import as_array, is_numeric
from rlkit.checks import InputError, import_extra
from rlkit.data.paths import PathBatch
from rlkit.data.replay.new_paths import flat_actions
from rlkit.envs.adapters.infos import concatenate_columns
from rlkit.envs.bounds import centre_and_radius, flat_bounds
from rlkit.envs.copies.spares import borrowed
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.envs.spaces import FlatSpace, NestedSpace, flat_space, has_text
from rlkit.envs.spec import have_same_layout
from rlkit.envs.wrappers.action_scaling import ActionScale
from rlkit.run.arguments import changes_between, describe_changes, summarize
from rlkit.types import Columns, EnvLike, Path

_ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+", re.ASCII)
_NOT_IN_HDF5 = re.compile(r"/|^\.?$")  # what the name of an array cannot have, or be
_EPISODES_AT_ONCE = 100  # HDF5 caches much for each episode until the file is closed
_STEP_KEYS = "observations", "actions", "rewards", "terminals", "timesteps"
_FIRST_TIMESTEP = "first_timestep"  # in the metadata of an episode whose beginning is missing


def load_paths(dataset_id: str, env: EnvLike = None) -> PathBatch:
    """The episodes of a Minari dataset on this machine, as paths.

    With `env`, a dataset that does not fit it is refused, and the actions are in its units, which
    `normalize` changes. Nothing is downloaded, and no env that the dataset names is made.
    """
    return Dataset(dataset_id, None if env is None else make_env(env)).as_batch()


def save_paths(paths: Iterable[Path], env: EnvLike, dataset_id: str) -> None:
    """Write paths of `env` as a new Minari dataset, with an id such as "hopper/mine-v0".

    Paths that batches have cut are joined, if they come in the order in which they were sampled.
    An episode that has not ended counts as truncated. The actions must be in the units of `env`,
    and are stored as the env without `normalize` got them.
    """
    folder = new_dataset_folder(dataset_id, env := make_env(env))
    if isinstance(paths, dict):
        raise InputError("save_paths takes a list of paths, not one path")
    minari, first_timesteps = import_extra("minari"), {}

    def episodes() -> Iterator[Any]:
        for index, episode in enumerate(filter(None, map(_with_known_end, _joined(paths, env)))):
            if first := int(episode["timesteps"][0]):
                first_timesteps[index] = {_FIRST_TIMESTEP: first}
            yield minari.data_collector.EpisodeBuffer(**_in_own_form(episode, env))

    # A dataset appears whole or not at all. Minari passes over a hidden folder.
    with tempfile.TemporaryDirectory(prefix=".", dir=_folder_of("")) as scratch:
        spaces = env.observation_space, _own_actions(env)
        data = Folder(scratch, "data")
        storage = _storage_class().new(data, *spaces, _registration(env), jpeg_encoding=False)
        storage.update_episodes(episodes())
        if not storage.total_steps:
            raise InputError("a dataset needs at least one step")
        storage.update_episode_metadata(first_timesteps.values(), first_timesteps)
        names = {"dataset_id": dataset_id, "env_id": env.inner_id}
        storage.update_metadata(names | {"minari_version": minari.__version__})
        namespace = dataset_id.rpartition("/")[0]
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        folder.mkdir(parents=True)
        data.rename(folder / "data")


def new_dataset_folder(dataset_id: str, env: EnvRecipe) -> Folder:
    """Where a new dataset of this env would be. It refuses one that could not be written."""
    _refuse_unsuited(env)
    for space in env.observation_space, env.action_space:
        dicts = (each for _, each, _ in space.walk() if isinstance(each, gymnasium.spaces.Dict))
        keys = [key for each in dicts for key in each.spaces]
        if has_text(space) or any(not isinstance(k, str) or _NOT_IN_HDF5.search(k) for k in keys):
            raise InputError(
                f"a dataset cannot hold text, or a key that is not a name with no slash: {space}"
            )
    if (folder := _folder_of(_checked_id(dataset_id))).exists():
        raise InputError(f"the dataset {dataset_id} exists; choose another id, or delete {folder}")
    for outer in Folder(dataset_id).parents[:-1]:
        if (_folder_of(outer.as_posix()) / "data/metadata.json").exists():
            raise InputError(f"{dataset_id} would be inside the dataset {outer}; choose another id")
    return folder


class Dataset:
    """A dataset on disk. Iterating over it reads one episode at a time, as paths for `env`."""

    def __init__(self, dataset_id: str, env: EnvRecipe | None) -> None:
        self.id, self._env = _checked_id(dataset_id), env
        if not (data := _folder_of(dataset_id) / "data").is_dir():
            raise InputError(
                f"there is no dataset {dataset_id} in {_folder_of('')}; set MINARI_DATASETS_PATH, "
                f"or fetch it with `minari download {dataset_id}`"
            )
        with self._reporting_damage():
            metadata = _storage_class().read_raw_metadata(data)
            if not metadata.keys() >= {"observation_space", "action_space"}:
                raise InputError("it states no spaces, and to make its env would run code")
            self._storage = storage = _storage_class().read(data)
            self._observations = flat_space(storage.observation_space)
            self._actions = flat_space(storage.action_space)
            self.n_episodes, self.n_steps = int(storage.total_episodes), int(storage.total_steps)
            if not self.n_steps:
                raise InputError("it has no steps")
            registration = json.loads(metadata.get("env_spec", "{}"))
            env_id = metadata.get("env_id") or registration.get("id")
            self._env_name = env_id and parse_env_id(env_id)[1]
            self._env_arguments = registration.get("kwargs")
        if env is not None:
            self._check_fit(env)

    def _check_fit(self, env: EnvRecipe) -> None:
        _refuse_unsuited(env)
        misfit = f"the dataset {self.id} does not fit {env.origin.name}"
        for name, own, wanted in (
            ("observations", self._observations, env.observation_space),
            ("actions", self._actions, _own_actions(env)),
        ):
            if not _mean_the_same(own, wanted):
                message = f"{misfit}: its {name} are in {own}, and the env's in {wanted}"
                raise InputError(" ".join(message.split()))
        if not (self._env_name and env.inner_id):
            return
        if self._env_name != parse_env_id(env.inner_id)[1]:
            difference = f"it was recorded on {self._env_name}"
        else:
            difference = _changed_arguments(self._env_arguments, env)
        if difference:
            raise InputError(
                f"{misfit}: {difference}. To use it all the same, copy it with "
                "save_paths(load_paths(dataset_id), env, new_id), where env is without normalize"
            )

    def __iter__(self) -> Iterator[Path]:
        storage = self._storage
        for first in range(0, self.n_episodes, _EPISODES_AT_ONCE):
            numbers = range(first, min(first + _EPISODES_AT_ONCE, self.n_episodes))
            with self._reporting_damage():
                pairs = storage.get_episodes(numbers), storage.get_episode_metadata(numbers)
                for episode, metadata in zip(*pairs, strict=True):
                    yield from self._paths_of(episode, int(metadata.get(_FIRST_TIMESTEP, 0)))

    def as_batch(self) -> PathBatch:
        """All the paths, read into flat arrays so that no step is held twice."""
        steps: Columns = {}
        lengths, infos, last_observations, stop = [], [], [], 0
        for path in self:
            lengths.append(n := len(path["rewards"]))
            if (stop := stop + n) > self.n_steps:
                break
            for key in _STEP_KEYS:
                if key not in steps:
                    steps[key] = np.empty((self.n_steps, *path[key].shape[1:]), path[key].dtype)
                steps[key][stop - n : stop] = path[key]
            infos.append(path["env_infos"])
            last_observations.append(path["last_observation"].copy())
        if stop != self.n_steps:
            raise InputError(f"the dataset {self.id} lacks the total of steps that it states")
        steps |= {"env_infos": concatenate_columns(infos, lengths), "agent_infos": {}}
        endings = {
            "truncated": ~steps["terminals"][np.cumsum(lengths) - 1],
            "last_observation": np.stack(last_observations),
            "env_index": np.zeros(len(lengths), int),
        }
        return PathBatch.from_arrays(steps, np.array(lengths), endings)

    def _paths_of(self, episode: Columns, first_timestep: int) -> Iterator[Path]:
        """One path, or several if the recording went on after an ending."""
        if not (n := len(episode["rewards"])):
            return
        obs = _flat(self._observations, episode["observations"], n + 1)
        actions = _flat(self._actions, episode["actions"], n)
        if self._env is not None and self._env.spec.raw_action_space is not None:
            centre, radius = centre_and_radius(self._actions)
            actions = ((actions - centre) / np.where(radius > 0, radius, 1)).astype(np.float32)
        terminals = np.asarray(episode["terminations"], bool).reshape(n)
        (ends,) = (terminals | np.asarray(episode["truncations"], bool).reshape(n))[:-1].nonzero()
        for start, stop in pairwise([0, *ends + 1, n]):
            yield {
                "observations": obs[start:stop],
                "actions": actions[start:stop],
                "rewards": np.asarray(episode["rewards"][start:stop], float),
                "terminals": terminals[start:stop],
                "timesteps": np.arange(start, stop) + first_timestep,
                "env_infos": _numbers(episode["infos"] or {}, n, np.r_[start:stop] - n, unquote),
                "agent_infos": {},
                "truncated": not terminals[stop - 1],
                "last_observation": obs[stop],
                "env_index": 0,
            }

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, OSError, AssertionError, ImportError) as error:
            raise InputError(f"the dataset {self.id} cannot be read: {error}") from error


def _mean_the_same(space: FlatSpace, other: FlatSpace) -> bool:
    """Whether both have the same values in the same columns, however precise their floats are."""
    if not have_same_layout(space, other):
        return False
    return np.allclose(flat_bounds(space), flat_bounds(other)) and all(
        np.array_equal(getattr(one, "start", 0), getattr(two, "start", 0))
        and (np.dtype(one.dtype).kind == "f") == (np.dtype(two.dtype).kind == "f")
        for (one, _), (two, _) in zip(space.leaves(), other.leaves(), strict=True)
    )


def _changed_arguments(recorded: dict[str, Any] | None, env: EnvRecipe) -> str:
    """Say how the arguments of a registered env differ from those that a dataset states."""
    if recorded is None or env.origin.n_shards:  # a vector env has arguments of its own
        return ""
    with borrowed(env.origin) as built:
        bare = layers(built)[-1]
        parameters, own = inspect.signature(type(bare)).parameters.values(), bare.spec.kwargs
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    ignored = dict.fromkeys(["render_mode", *inspect.signature(gymnasium.make).parameters])
    old, new = (summarize(defaults | arguments | ignored) for arguments in (recorded, own))
    return describe_changes(changes_between(old, new))


def _checked_id(dataset_id: object) -> str:
    """An id has no dot and no leading slash, and so stays within the datasets' folder."""
    if not (isinstance(dataset_id, str) and _ID.fullmatch(dataset_id)):
        raise InputError(
            f"a dataset's id is text such as 'mine-v0' or 'hopper/mine-v0', not {dataset_id!r}; "
            "MINARI_DATASETS_PATH chooses the folder"
        )
    return dataset_id


def _folder_of(dataset_id: str) -> Folder:
    return import_extra("minari.storage").get_dataset_path(dataset_id).absolute()


def _storage_class() -> Any:
    import_extra("h5py")
    return import_extra("minari.dataset.minari_storage").MinariStorage


def _refuse_unsuited(env: EnvRecipe) -> None:
    if env.agents:
        raise InputError(f"a dataset holds one agent's steps, and {env.origin.name} has several")
    if env.normalizer_names:
        raise InputError(
            "a dataset cannot follow the running statistics of the env's wrappers; take those "
            "off, and make the networks with normalize_obs=True"
        )


def _own_actions(env: EnvRecipe) -> FlatSpace:
    return env.action_space if env.spec.raw_action_space is None else env.spec.raw_action_space


def _registration(env: EnvRecipe) -> Any:
    """What lets Minari make the env again, if gymnasium can do that alone."""
    origin, source = env.origin, env.origin.source
    is_wrapped = origin.wrappers or origin.atari or origin.masked or origin.episodes_per_trial
    if not isinstance(source, gymnasium.envs.registration.EnvSpec) or is_wrapped or origin.n_shards:
        return None
    registration = replace(source, kwargs=source.kwargs | origin.kwargs)
    try:
        registration.to_json()
    except (TypeError, ValueError):
        return None
    return registration


def _flat(space: FlatSpace, values: Any, n: int) -> np.ndarray:
    """(n, flat_dim), from arrays of n values that are nested as the space is."""
    if isinstance(space, NestedSpace):
        members = [_flat(each, values[key], n) for key, each, _ in space.members if each.flat_dim]
        return np.concatenate(members, 1, dtype=space.flat_dtype)
    values = np.asarray(values)
    fits = len(values) == n and values.size == n * np.prod(space.shape or ())
    if not fits or (flats := space.flatten_regular(values.reshape(n, -1))) is None:
        raise InputError(f"an array of the shape {values.shape} is not {n} values in {space}")
    return flats


def _numbers(infos: Columns, n: int, rows: np.ndarray, name: Callable[[str], str] = str) -> Columns:
    """These rows of the infos that have numbers for each of n steps, and perhaps for the reset."""
    kept: Columns = {}
    for key, column in infos.items():
        if isinstance(column, dict):
            kept[name(str(key))] = _numbers(column, n, rows, name)
        elif np.shape(column)[:1] in ((n,), (n + 1,)) and is_numeric(column := as_array(column)):
            kept[name(str(key))] = column[rows]
    return kept


def _quoted(key: str) -> str:
    """An info's key as a name in HDF5, from which `unquote` gives it back."""
    if not key:
        raise InputError("a dataset cannot hold an info whose key is empty; give it a name")
    return _NOT_IN_HDF5.sub(lambda found: f"%{ord(found[0]):X}", key.replace("%", "%25"))


def _joined(paths: Iterable[Path], env: EnvRecipe) -> Iterator[Path]:
    """One path for each episode, or for each unbroken part of one."""
    unfinished: dict[object, list[Path]] = {}
    for path in map(lambda path: _checked(path, env), paths):
        parts = unfinished.pop(stream := path.get("env_index"), [])
        if parts and not (
            parts[-1]["timesteps"][-1] + 1 == path["timesteps"][0]
            and np.array_equal(parts[-1]["last_observation"], path["observations"][0])
        ):
            yield _as_one(parts)
            parts = []
        parts.append(path)
        if path["terminals"][-1] or path.get("truncated"):
            yield _as_one(parts)
        else:
            unfinished[stream] = parts
    yield from map(_as_one, unfinished.values())


def _checked(path: Path, env: EnvRecipe) -> Path:
    keys = "observations", "last_observation", "rewards", "terminals"
    if missing := [key for key in (*keys, "actions") if key not in path]:
        raise InputError(f"a path needs {missing[0]!r}")
    arrays = {key: as_array(path[key]) for key in keys}
    n, size = len(arrays["rewards"]), env.observation_space.flat_dim
    shapes = [array.shape for array in arrays.values()]
    if not n or shapes != [(n, size), (size,), (n,), (n,)]:
        raise InputError(
            f"a path's {', '.join(keys)} need the shapes (T, {size}), ({size},), (T,) and (T,) "
            f"for {env.origin.name}, not {', '.join(map(str, shapes))}"
        )
    arrays["actions"] = flat_actions(path["actions"], env.action_space)
    return {"timesteps": np.arange(n), "env_infos": {}} | path | arrays


def _as_one(parts: list[Path]) -> Path:
    steps = PathBatch(parts).steps
    joined = {key: steps[key] for key in _STEP_KEYS}
    return parts[-1] | joined | {"env_infos": steps.get("env_infos", {})}


def _with_known_end(episode: Path) -> Path | None:
    """The episode, less a last step that timed out with no observation after it."""
    if episode.get("has_last_observation", True) or episode["terminals"][-1]:
        return episode
    n = len(episode["rewards"])
    shorter = {
        key: episode[key][:-1] for key in ("observations", "actions", "rewards", "terminals")
    }
    shorter["last_observation"] = episode["observations"][-1]
    shorter["env_infos"] = _numbers(episode["env_infos"], n, np.arange(n - 1))
    return episode | shorter if n > 1 else None


def _in_own_form(episode: Path, env: EnvRecipe) -> Columns:
    """The arguments of Minari's `EpisodeBuffer`. The reset's infos repeat the first step's."""
    obs = np.concatenate([episode["observations"], episode["last_observation"][None]])
    actions, terminals, n = episode["actions"], episode["terminals"] != 0, len(obs) - 1
    if env.spec.raw_action_space is not None:
        actions = ActionScale(env.spec.raw_action_space).of_rows(actions)
    return {
        "observations": env.observation_space.map_leaves(lambda s, x: s.to_values(x, False), obs),
        "actions": _own_actions(env).map_leaves(lambda s, x: s.to_values(x, True), actions),
        "rewards": episode["rewards"],
        "terminations": terminals,
        "truncations": (np.arange(n) == n - 1) & ~terminals,
        "infos": _numbers(episode["env_infos"], n, np.r_[0, :n], _quoted),
    }
