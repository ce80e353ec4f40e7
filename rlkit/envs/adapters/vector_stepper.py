"""Stepping a gymnasium vector env, whatever its autoreset mode.

The three autoreset modes differ in what the step that ends an episode gives, and in what follows:

    NEXT_STEP  the last observation; the row's next step is only its reset
    SAME_STEP  the next episode's first observation, with the last one in the infos
    DISABLED   the last observation; the row must be reset through a mask
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from gymnasium.vector import AutoresetMode

from rlkit.arrays import all_finite, as_array, is_numeric
from rlkit.checks import InputError
from rlkit.envs.adapters.vector_values import (
    BadRow,
    as_tensors,
    batched_actions,
    count_rows,
    device_of,
    final_infos,
    infos_by_row,
    read_rows,
    rows_of,
    write_rows,
)
from rlkit.envs.masked import MasksInObservations
from rlkit.envs.masks import mask_columns
from rlkit.envs.normalized import unit_actions
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.rewards import reduce_rewards
from rlkit.envs.values import (
    BadValue,
    name_envs,
    read_flag,
    read_info,
    read_reset,
    read_reward,
    write_observation,
)
from rlkit.envs.vector import autoreset_mode_of, each_layer_gets_the_options
from rlkit.types import Step

_SUSPECT_FINALS = 20  # episodes, after which their last observations count as lost
_ALE_CLOCK = "episode_frame_number"

# By the id of each vector env, as the user may hand the same one to several samplers.
_last_to_reset: "WeakValueDictionary[int, VectorStepper]" = WeakValueDictionary()


class VectorStepper:
    """Resets and steps a vector env, and checks what it returns."""

    def __init__(self, env: Any, recipe: EnvRecipe, first_index: int) -> None:
        self.env, self.spec, self.n_rows = env, recipe.spec, env.num_envs
        self.mode, self._first_index = autoreset_mode_of(env), first_index
        self._added_mask = mask_columns(self.spec) if recipe.origin.masked else None
        if self._added_mask is not None:
            self.env = MasksInObservations(env)
        self._reward_metric = recipe.origin.reward_metric
        self._scale = unit_actions(env.single_action_space)[1] if recipe.origin.normalized else None
        self.describe: Callable[[int], str] = lambda row: f"env {first_index + row}"
        self.device: Any = None  # of the env's tensors, if it is written in torch
        self.obs = self._empty(self.n_rows)  # as the env last gave them
        self.first_obs: dict[int, np.ndarray] = {}  # of rows that the env has reset, or will next
        self._reset_info_keys: set[Any] = set()
        self._game_frames: np.ndarray | None = None
        self._checks_finals, self._n_suspect_finals = True, 0
        # A wrapper or a metric may add to every reward, that of a reset too.
        self._checks_reset_reward = env is env.unwrapped and self._reward_metric is None

    def reset_all(self, seed: int | None, options: Any) -> np.ndarray:
        self.obs, infos = self._reset(seed, options, self.n_rows)
        self.first_obs, self._reset_info_keys = {}, set(infos)
        _last_to_reset[id(self.env.unwrapped)] = self
        return self.obs.copy()

    def check_undisturbed(self) -> None:
        if _last_to_reset.get(id(self.env.unwrapped)) is not self:
            raise InputError(
                "another sampler or an evaluation has reset this vector env, so its episodes "
                "cannot go on; give each its own, or give make_vec_env a function of num_envs"
            )

    def reset(self, rows: list[int], options: Any) -> np.ndarray:
        """A row that the env resets by itself is left to it. Any other is reset through a mask."""
        if masked := [row for row in rows if row not in self.first_obs]:
            self.reset_through_mask(masked, options)
        return np.array([self.first_obs.get(row, self.obs[row]) for row in rows])

    def reset_through_mask(self, rows: list[int], options: Any = None) -> None:
        mask = np.zeros(self.n_rows, bool)
        mask[rows] = True
        given = mask.copy() if self.device is None else as_tensors(mask.copy(), self.device)
        with each_layer_gets_the_options(self.env):
            obs, _ = self._reset(None, {**(options or {}), "reset_mask": given}, len(rows))
        if len(obs) < self.n_rows:  # EnvPool gives only the rows that it reset
            self.obs[rows] = obs
            return
        if self._added_mask is not None:  # the infos are only those of the rows that were reset
            obs[~mask, self._added_mask] = self.obs[~mask, self._added_mask]
        if (moved := ~mask & (obs != self.obs).any(1)).any():
            raise InputError(
                f"{type(self.env.unwrapped).__name__} ignores reset_mask: a reset of "
                f"{self._name(rows[0])} also moved {self._name(moved.argmax())}. rlkit resets "
                "single rows when autoreset is DISABLED, or when max_path_length is below the "
                "env's own limit. Either make the env with that limit, or have a masked reset "
                "return the other rows' observations as they were, with no new noise"
            )
        self.obs = obs

    def _reset(self, seed: int | None, options: Any, n_reset: int) -> tuple[np.ndarray, Any]:
        try:
            result = read_reset(self.env.reset(seed=seed, options=options))
        except BadValue as error:
            raise error.located(self._name_all()) from None
        self.device = device_of(result[0])
        n_rows = n_reset if count_rows(result[0]) == n_reset else self.n_rows
        obs = self._flat(result[0], n_rows, lambda row: f"the reset of {self._name(row)}")
        return obs, result[1]

    def step(self, flat_actions: np.ndarray) -> Step:
        actions = batched_actions(self.spec.action_space, flat_actions)
        actions = actions if self._scale is None else self._scale(actions)
        actions = actions if self.device is None else as_tensors(actions, self.device)
        try:
            result = self.env.step(actions)
        except BadValue as error:  # from one of rlkit's wrappers
            raise error.located(self._name_all()) from None
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise InputError(
                "the vector env's step must return (observations, rewards, terminations, "
                "truncations, infos)"
            )
        before, self.obs = self.obs, self._flat(result[0], self.n_rows, self.describe)
        obs, (rewards, vectors) = self.obs.copy(), self._rewards(result[1])
        terminated = self._flags(result[2], "terminated")
        truncated = self._flags(result[3], "truncated")
        try:
            infos: Any = read_info(result[4])
        except BadValue as error:
            raise error.located(self._name_all()) from None
        by_row = infos_by_row(infos, self.n_rows) if infos else None

        restarted = list(self.first_obs) if self.mode is AutoresetMode.NEXT_STEP else []
        ended = (terminated | truncated).nonzero()[0].tolist()
        if ended:
            self._check_mode(ended, infos)
        if restarted:
            self._check_restarts(restarted, rewards)
        if _ALE_CLOCK in infos:
            self._check_games_restart(restarted, np.array(infos[_ALE_CLOCK]))
        self.first_obs = {}
        if self.mode is AutoresetMode.NEXT_STEP:
            # A last observation may allow no action, so the one before it stands in.
            self.first_obs = {row: before[row] for row in ended}
        elif self.mode is AutoresetMode.SAME_STEP and ended:
            self.first_obs = {row: self.obs[row] for row in ended}
            self._write_final(obs, by_row or [], infos, ended)
            if self._checks_finals:
                self._check_finals(before[ended], obs[ended], self.obs[ended])
        if vectors is not None:
            pairs = zip(by_row or [{}] * self.n_rows, vectors, strict=True)
            by_row = [info | {"reward_vector": vector} for info, vector in pairs]
        return Step(obs, rewards, terminated, truncated, by_row, ended, restarted)

    def _check_mode(self, ended: list[int], infos: dict[str, Any]) -> None:
        """A misstated mode would give paths that run from one episode into another."""
        has_final, row = infos.get("final_obs") is not None, ended[0]
        if self.mode is AutoresetMode.SAME_STEP:
            if has_final:
                return
            fault = "the infos have no 'final_obs'"
        elif has_final:
            fault = "the infos have a 'final_obs', as under SAME_STEP"
        elif again := self.first_obs.keys() & ended:
            row, fault = min(again), "that step should only have reset it"
        else:
            return
        raise InputError(
            f"the vector env does not follow its autoreset mode {self.mode.name}: it ended "
            f"{self.describe(row)}, but {fault}"
        )

    def _write_final(
        self, obs: np.ndarray, by_row: list[Any], infos: dict[str, Any], ended: list[int]
    ) -> None:
        """Put the ended episodes' last observations and infos in place of the new episodes'."""
        final, last_infos = infos["final_obs"], final_infos(infos, self.n_rows)
        is_dense = not (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype("O"))
        n_finals = count_rows(final) if is_dense else len(final)
        if n_finals not in (self.n_rows, None):
            raise InputError(
                f"bad final_obs from {self._name_all()}: it has {n_finals} rows, but needs all "
                f"{self.n_rows}, whichever of them ended"
            )
        for row in ended:
            try:
                last = rows_of(final, row) if is_dense else rows_of(final[row], ...)
                write_observation(self.spec.observation_space, obs[row], last)
            except (InputError, IndexError) as error:
                cause = error.cause if isinstance(error, BadValue) else error
                raise InputError(f"bad final_obs from {self.describe(row)}: {cause}") from None
            if last_infos is not None:
                # What a reset does not report is about this step, as a wrapper's statistics are.
                added = {k: v for k, v in by_row[row].items() if k not in self._reset_info_keys}
                by_row[row] = added | last_infos[row]

    def _check_finals(self, before: np.ndarray, last: np.ndarray, first: np.ndarray) -> None:
        """An episode may jump to where the next one begins, but hardly every time.

        Each is (ended rows, obs_dim): before the last step, after it, and after the reset.
        """
        self._checks_finals = np.array_equal(last, first)
        self._n_suspect_finals += (last != before).any(1).sum()
        if self._checks_finals and self._n_suspect_finals >= _SUSPECT_FINALS:
            raise InputError(
                f"the final_obs of {type(self.env.unwrapped).__name__} has always been the next "
                "episode's first observation, so the last one is lost. Copy it before the reset "
                "writes into the same array, or use the autoreset mode NEXT_STEP"
            )

    def _check_restarts(self, rows: list[int], rewards: np.ndarray) -> None:
        """Under NEXT_STEP these rows' steps are not recorded, so they must have been resets."""
        name = type(self.env.unwrapped).__name__
        if self._checks_reset_reward and rewards[rows].any():
            raise InputError(
                f"{name} gave a reward in the step after an episode's end, which under NEXT_STEP "
                "is only a reset and is not recorded. If it resets a row in the step that ends "
                "the episode, its autoreset mode is SAME_STEP; otherwise make that reward 0"
            )

    def _check_games_restart(self, rows: list[int], frames: np.ndarray) -> None:
        """ALE counts each game's frames, which shows whether these rows have begun new ones."""
        before, self._game_frames = self._game_frames, frames
        if before is not None and (frames[rows] > before[rows]).any():
            raise InputError(
                "the game went on after the env had reported its end, so a real step would be "
                "dropped as a reset; ALE does that with life_loss_info, so leave that option off"
            )

    def _flat(self, batch: Any, n_rows: int, describe: Callable[[int], str]) -> np.ndarray:
        flats = self._empty(n_rows)
        try:
            write_rows(self.spec.observation_space, flats, batch)
        except BadRow as error:
            raise InputError(f"bad observation from {describe(error.row)}: {error}") from None
        except InputError as error:
            raise InputError(f"bad observations from {self._name_all()}: {error}") from None
        if flats.dtype.kind == "f" and not all_finite(flats):
            row, column = np.argwhere(~np.isfinite(flats))[0]
            raise InputError(
                f"bad observation from {describe(row)}: it is {flats[row, column]} in flat "
                f"column {column}"
            )
        return flats

    def _rewards(self, given: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """(n_rows,); and with a `reward_metric`, the vectors that they were reduced from."""
        vectors = None
        if self._reward_metric is not None:
            vectors = as_array(given).astype(float)
            vectors = vectors[:, None] if vectors.ndim == 1 else np.atleast_2d(vectors)
            given = [reduce_rewards(self._reward_metric, vector) for vector in vectors]
        array = self._column(given, "rewards")
        if array.size == self.n_rows and is_numeric(array) and all_finite(array):
            return array.astype(float).ravel(), vectors
        return np.array(read_rows(given, read_reward, self.describe)), vectors

    def _flags(self, given: Any, name: str) -> np.ndarray:
        """A copy, (n_rows,)."""
        array = self._column(given, f"{name} flags")
        kind = array.dtype.kind
        is_whole = kind in "biu" or (kind == "f" and ((array == 0) | (array == 1)).all())
        if array.size == self.n_rows and is_whole:
            return array.astype(bool).ravel()
        return np.array(read_rows(given, partial(read_flag, name), self.describe))

    def _column(self, given: Any, what: str) -> np.ndarray:
        array = as_array(given)
        if array.shape[:1] != (self.n_rows,):
            raise InputError(
                f"bad {what} from {self._name_all()}: they have the shape {array.shape} and the "
                f"dtype {array.dtype}, but must be one number for each of {self.n_rows} rows"
            )
        return array

    def _empty(self, n_rows: int) -> np.ndarray:
        space = self.spec.observation_space
        return np.empty((n_rows, space.flat_dim), space.flat_dtype)

    def _name(self, row: Any) -> str:
        return f"env {self._first_index + row} (row {row})"

    def _name_all(self) -> str:
        rows = range(self._first_index, self._first_index + self.n_rows)
        return f"the vector env of {name_envs(rows)}"
