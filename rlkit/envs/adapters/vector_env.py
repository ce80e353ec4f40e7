"""A gymnasium vector env as an `EnvBatch`, whatever its autoreset mode.

The three autoreset modes differ in what the step that ends an episode gives, and in what follows:

    NEXT_STEP  the last observation; the row's next step is only its reset
    SAME_STEP  the next episode's first observation, with the last one in the infos
    DISABLED   the last observation; the row must be reset through a mask
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlkit.arrays import any_true, copied, like, on_host, take
from rlkit.checks import InputError
from rlkit.envs.adapters.checked import count_rows, flat_observations, read_step, rows_of
from rlkit.envs.adapters.infos import Reports, read_reports
from rlkit.envs.batch import EnvBatch, ResetOptions, Step
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import BadValue, read_info, read_reset
from rlkit.envs.vector import autoreset_mode_of, each_layer_gets_the_options, is_by_row, row_states
from rlkit.envs.wrappers.masks import MasksInObservations, mask_columns
from rlkit.envs.wrappers.reward_reduction import RewardMetric
from rlkit.types import Array

_SUSPECT_FINALS = 20  # episodes, after which their last observations count as lost
_ALE_CLOCK = "episode_frame_number"


class VectorEnvBatch(EnvBatch):
    """This steps a vector env, and checks what it returns. `spec` has the env's own actions."""

    observations: Array  # (num_envs, obs_dim), as the env last gave them
    # What the policy sees next in the rows that `resets_itself` marks, (num_envs, obs_dim).
    first_observations: Array

    def __init__(self, env: VectorEnv, spec: EnvSpec, metric: RewardMetric = None) -> None:
        super().__init__(spec, env.num_envs)
        self.env: Any = env
        self.mode = autoreset_mode_of(env)
        self.resets_itself = np.zeros(self.num_envs, bool)  # the rows that the last step ended
        self._added_mask = mask_columns(spec) if isinstance(env, MasksInObservations) else None
        self._metric = metric
        self._reset_info_keys: set[Any] = set()
        self._game_frames: np.ndarray | None = None
        self._checks_finals, self._n_suspect_finals = True, 0
        bare = env.env if isinstance(env, MasksInObservations) else env
        # A wrapper or a metric may add to every reward, that of a reset too.
        self._checks_reset_reward = bare is env.unwrapped and metric is None

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        """Without a seed, a row that the env resets by itself is left to it."""
        if seed is not None:
            return self.reset_all(seed, options[0] if options else None)
        first = take(self.first_observations, rows)
        if any_true(is_masked := ~self.resets_itself[rows]):
            self.reset_through_mask(rows[is_masked], options[0] if options else None)
            first[is_masked] = take(self.observations, rows[is_masked])
        return first

    def reset_all(self, seed: int | None, options: Mapping[str, Any] | None) -> Array:
        self.observations, infos = self._reset(seed, options, self.num_envs)
        self.first_observations, self._reset_info_keys = self.observations, set(infos)
        self.resets_itself = np.zeros(self.num_envs, bool)
        return copied(self.observations)

    def reset_through_mask(self, rows: np.ndarray, options: Mapping[str, Any] | None) -> None:
        mask, before = np.zeros(self.num_envs, bool), self.observations
        mask[rows] = True
        with each_layer_gets_the_options(self.env):
            options = {**(options or {}), "reset_mask": like(before, mask.copy())}
            obs, _ = self._reset(None, options, len(rows))
        if len(obs) < self.num_envs:  # EnvPool gives only the rows that it reset
            before[rows] = obs
            return
        if self._added_mask is not None:  # the infos are only those of the rows that were reset
            obs[~mask, self._added_mask] = before[~mask, self._added_mask]
        if any_true(moved := ~mask & on_host((obs != before).any(1))):
            raise InputError(
                f"{type(self.env.unwrapped).__name__} ignores reset_mask: a reset of row {rows[0]} "
                f"also moved row {moved.argmax()}. rlkit resets single rows when autoreset is "
                "DISABLED, or when max_path_length is below the env's own limit. Either make the "
                "env with that limit, or have a masked reset return the other rows' observations "
                "as they were, with no new noise"
            )
        self.observations = obs

    def _reset(
        self, seed: int | None, options: Mapping[str, Any] | None, n_reset: int
    ) -> tuple[Array, Mapping[Any, Any]]:
        batch, infos = read_reset(self.env.reset(seed=seed, options=options))
        n_rows = n_reset if count_rows(batch) == n_reset else self.num_envs
        return flat_observations(self.spec.observation_space, batch, n_rows), infos

    def _step_env(self, actions: Array) -> Sequence[Any]:
        given = self.spec.action_space.map_leaves(lambda x, at: x.to_values(at, True), actions)
        if not (isinstance(result := self.env.step(given), tuple | list) and len(result) == 5):
            raise InputError(
                "the vector env's step must return (observations, rewards, terminations, "
                "truncations, infos)"
            )
        return result

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        result = self._step_env(actions)
        step = read_step(self.spec.observation_space, self.num_envs, result, self._metric)
        seen, rewards, terminated, truncated, reports, _ = step
        before, self.observations, obs = self.observations, seen, copied(seen)
        ended, infos = terminated | truncated, read_info(result[4])
        has_restarts = self.mode is AutoresetMode.NEXT_STEP and any_true(self.resets_itself)
        restarted = self.resets_itself if has_restarts else None
        if has_ended := any_true(ended):
            self._check_mode(ended, infos.get("final_obs") is not None)
        if restarted is not None:
            self._check_restarts(restarted, rewards)
        if _ALE_CLOCK in infos:
            self._check_games_restart(restarted, np.array(infos[_ALE_CLOCK]))
        if self.mode is AutoresetMode.NEXT_STEP:
            # A last observation may allow no action, so the one before it stands in.
            self.first_observations, self.resets_itself = before, ended
        elif self.mode is AutoresetMode.SAME_STEP:
            self.first_observations, self.resets_itself = self.observations, ended
            if has_ended:
                rows = ended.nonzero()[0]
                obs[rows] = like(obs, self._final_observations(infos["final_obs"], rows))
                reports = self._final_reports(reports, infos.get("final_info"), ended)
                if self._checks_finals:
                    n_moved = (obs[rows] != before[rows]).any(1).sum()
                    self._check_finals((obs[rows] == seen[rows]).all(), n_moved)
        return Step(obs, rewards, terminated, truncated, reports, restarted)

    def _final_observations(self, final: Any, rows: np.ndarray) -> np.ndarray:
        """The flat last observations of `rows`, from a batch or from a list by row."""
        n = len(final) if is_by_row(final) else count_rows(final)
        if n not in (self.num_envs, None):
            cause = f"it has {n} rows, but needs all {self.num_envs}, whichever of them ended"
            raise BadValue("final_obs", cause)
        try:
            last = (final[row] for row in rows) if is_by_row(final) else rows_of(final, rows)
            return flat_observations(self.spec.observation_space, last, len(rows))
        except BadValue as error:
            raise BadValue("final_obs", error.cause, rows[error.row or 0]) from None
        except IndexError as error:
            raise BadValue("final_obs", str(error), rows[0]) from None

    def _final_reports(self, reports: Reports, final: Any, ended: np.ndarray) -> Reports:
        """Put the ended episodes' last infos in place of the new episodes' first.

        What a reset does not report is about this step, as a wrapper's statistics are.
        """
        if final is None:
            return reports
        for key in [key for key in reports if key[0] in self._reset_info_keys]:
            reports[key] = [(rows[~ended[rows]], x[~ended[rows]]) for rows, x in reports[key]]
        for key, entries in read_reports(final, self.num_envs, ended).items():
            reports[key] = reports.get(key, []) + entries
        return reports

    # A vector env that does not do what its mode says would give paths that are silently wrong.

    def _check_mode(self, ended: np.ndarray, has_final: bool) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            if has_final:
                return
            fault = "the infos have no 'final_obs'"
        elif has_final:
            fault = "the infos have a 'final_obs', as under SAME_STEP"
        elif any_true(ended := ended & self.resets_itself):
            fault = "that step should only have reset it"
        else:
            return
        cause = f"the vector env does not follow its autoreset mode {self.mode.name}"
        raise BadValue("step", f"{cause}: it ended the episode, but {fault}", int(ended.argmax()))

    def _check_finals(self, are_first: Any, n_moved: Any) -> None:
        """An episode may jump to where the next one begins, but hardly every time.

        `are_first` says whether all last observations of a step were the next episodes' first, and
        `n_moved` how many of them differed from the observations before.
        """
        self._checks_finals = bool(are_first)
        self._n_suspect_finals += int(n_moved)
        if self._checks_finals and self._n_suspect_finals >= _SUSPECT_FINALS:
            raise InputError(
                f"the final_obs of {type(self.env.unwrapped).__name__} has always been the next "
                "episode's first observation, so the last one is lost. Copy it before the reset "
                "writes into the same array, or use the autoreset mode NEXT_STEP"
            )

    def _check_restarts(self, restarted: np.ndarray, rewards: np.ndarray) -> None:
        """Under NEXT_STEP these rows' steps are not recorded, so they must have been resets."""
        if self._checks_reset_reward and np.count_nonzero(rewards[restarted]):
            raise InputError(
                f"{type(self.env.unwrapped).__name__} gave a reward in the step after an episode's "
                "end, which under NEXT_STEP is only a reset and is not recorded. If it resets a "
                "row in the step that ends the episode, its autoreset mode is SAME_STEP; otherwise "
                "make that reward 0"
            )

    def _check_games_restart(self, restarted: np.ndarray | None, frames: np.ndarray) -> None:
        """ALE counts each game's frames, which shows whether these rows have begun new ones."""
        before, self._game_frames = self._game_frames, frames
        if before is not None and restarted is not None and (frames > before)[restarted].any():
            raise InputError(
                "the game went on after the env had reported its end, so a real step would be "
                "dropped as a reset; ALE does that with life_loss_info, so leave that option off"
            )

    def states(self, rows: np.ndarray) -> Any:
        return row_states(self.env, rows)
