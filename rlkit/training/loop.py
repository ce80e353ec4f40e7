"""The loop over iterations that every algorithm runs in."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_float, check_int, check_optional_int
from rlkit.data.episodes import EpisodeTracker, count_env_steps
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.env_set import rows_of_instance
from rlkit.envs.learned import refuse_unnormalized
from rlkit.envs.recipe import env_for, make_env
from rlkit.logger.saving import files_due, write_snapshot
from rlkit.logger.state import state as logger_state
from rlkit.networks.policies.per_agent import policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.untrained import warn_of_untrained_weights
from rlkit.run.arguments import summarize
from rlkit.run.context import current, one_blas_thread, resolve_seed
from rlkit.run.object_contents import not_saved
from rlkit.run.seeds import derive_seed, seed_globals
from rlkit.samplers.evaluation import MAX_ENVS
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.action_bounds import adopt_action_bounds
from rlkit.training.changes import ChangeWatch, refuse_diverged
from rlkit.training.claim import claim_run
from rlkit.training.console import describe_finish, training_bar
from rlkit.training.devices import check_device, on_device
from rlkit.training.env_notes import describe_reading, refuse_unreachable_actions
from rlkit.training.evaluation import Evaluator, evaluation_env, evaluation_sampler
from rlkit.training.length import DEFAULT_N_ITR, RunLength, check_length, is_reached
from rlkit.training.row import Callback, ProgressRow
from rlkit.training.signature import current_arguments, given_arguments, unnamed
from rlkit.training.snapshots import STATE_ENTRIES, TrainingState, start_or_resume
from rlkit.types import Path, Policy, SamplesData

SAMPLER_SETTINGS = ("max_path_length", "whole_paths", "n_envs")


class TrainingLoop:
    """Runs `_run_iteration`, which a subclass writes, and then evaluates, logs and saves.

    n_itr: iterations to run. The default does not apply when n_timesteps is given.
    n_timesteps: stop after the iteration in which this many env steps are reached.
    batch_size: env steps in an iteration.
    max_path_length: a time limit for episodes, besides the env's own.
    discount: the discount factor.
    whole_paths: finish episodes at the end of a batch, instead of going on in the next.
    n_envs: copies of the env that are stepped together.
    sampler_cls: a class to use instead of VectorizedSampler.
    sampler_args: further arguments of the sampler, such as timeout.
    eval_env: evaluate on this env. An id gets the training env's wrappers, and if it is the same
        id, its arguments.
    eval_env_args: arguments of the evaluation's env, over those that it has; {} for none.
    eval_interval: evaluate after every so many iterations.
    eval_episodes: episodes of each evaluation, with deterministic and again with drawn actions.
    target_return: stop once the deterministic evaluation reaches this mean return.
    log_infos: keys of the env's infos whose sums over each episode are logged.
    reward_metric: mean, sum, min, max or a function, over a team's returns or a vector reward.
    seed: seeds sampling and updates, instead of the run's seed.
    device: where the policy and the baseline learn: cpu, cuda or cuda:N.
    """

    _not_saved: tuple[str, ...] = ("n_itr", "n_timesteps", "device", "sampler_args")
    _not_saved += ("_given", "_seeds_globals", "_training_state", "_change_watch")
    _training_state: TrainingState | None = None
    _watched_settings: tuple[str, ...] = SAMPLER_SETTINGS  # attributes that parts have copied
    _state_entries: tuple[str, ...] = STATE_ENTRIES
    _given: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._given = summarize(given_arguments(cls, args, kwargs), unnamed)
        return self

    def __init__(
        self,
        env: Any,
        policy: Policy,
        *,
        n_itr: int = DEFAULT_N_ITR,
        n_timesteps: int | None = None,
        batch_size: int,
        max_path_length: int | None = None,
        discount: float = 0.99,
        whole_paths: bool,
        n_envs: int | None = None,
        sampler_cls: type | None = None,
        sampler_args: dict[str, Any] | None = None,
        eval_env: Any = None,
        eval_env_args: dict[str, Any] | None = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        target_return: float | None = None,
        log_infos: Sequence[str] = (),
        reward_metric: Any = None,
        seed: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.n_itr, self.n_timesteps = check_length(n_itr, n_timesteps)
        self.discount = check_float("discount", discount, 0, 1)
        self.eval_interval = check_optional_int("eval_interval", eval_interval)
        has_eval_env = eval_env is not None or eval_env_args is not None
        if self.eval_interval is None and (has_eval_env or target_return is not None):
            self.eval_interval = 1
        self.eval_episodes = check_int("eval_episodes", eval_episodes)
        self.target_return = target_return and check_float("target_return", target_return)
        self.log_infos = (log_infos,) if isinstance(log_infos, str) else tuple(log_infos)
        self.device = check_device(current().device or device)
        self.seed = resolve_seed(seed, "algorithm")
        self._seeds_globals = seed is not None

        self.env = make_env(env, reward_metric=reward_metric)
        self.policy = on_device(policy, self.device)
        for member in policies_in(policy):
            if isinstance(member, StochasticPolicy):
                member.prepare_layers()
        self.eval_env = self.env
        if has_eval_env:
            eval_env = evaluation_env(self.env, eval_env, eval_env_args)
            self.eval_env = env_for(policy, make_env(eval_env, reward_metric=reward_metric))
            refuse_unnormalized(self.env.normalizer_names, self.eval_env.normalizer_names)
        self.sampler_cls, self.sampler_args = sampler_cls, dict(sampler_args or {})
        options = {
            "batch_size": batch_size,
            "max_path_length": max_path_length,
            "n_envs": n_envs,
            "whole_paths": whole_paths,
            "seed": derive_seed(self.seed, "sampler"),
            **self.sampler_args,
        }
        self.sampler = (sampler_cls or VectorizedSampler)(self.env, policy, **options)
        self.batch_size, self.max_path_length, self.n_envs, self.whole_paths = (
            getattr(self.sampler, name, options[name])
            for name in ("batch_size", "max_path_length", "n_envs", "whole_paths")
        )
        eval_sampler = None
        if self.eval_interval:
            origin = self.eval_env.origin
            if origin.is_vector_instance and origin.source is self.env.origin.source:
                raise InputError("evaluation cannot share the vector env; pass another as eval_env")
            n_envs = self._n_eval_envs()
            seed = derive_seed(self.seed, "evaluation")
            eval_sampler = evaluation_sampler(self.eval_env, policy, n_envs, seed, options)

        adopt_action_bounds(policy, self.env.spec)

        self.current_itr = 0
        self.total_env_steps = 0
        self._episodes = EpisodeTracker()
        self._run_length = RunLength((self.n_itr, self.n_timesteps))
        self._run_evaluator = Evaluator(eval_sampler)
        self._progress_row = ProgressRow()
        self._change_watch = ChangeWatch(policy)
        self._change_watch.pass_on_settings(self, self._watched_settings, self._apply_setting)
        self._change_watch.refuse_stale_optimizers(self)

    # The hooks that a subclass may override

    def init_opt(self) -> None:
        """Build optimizers and whatever else training needs. A resume then restores them."""

    def obtain_samples(self, itr: int) -> list[Path]:
        self._pass_on_settings()
        return self.sampler.obtain_samples(itr)

    def shape_rewards(self, itr: int, path: Path) -> Any:
        """The rewards to learn from, one for each step. What is logged stays the env's own."""
        return path["rewards"]

    def log_diagnostics(self, paths: list[Path]) -> None:
        """Record columns of your own."""

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        """What `load_snapshot` will give. An override adds to these entries."""
        return {"itr": itr, **self._required_entries()}

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs: what the algorithm holds, and the global generators."""
        return self._set_up().capture(self.device)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_up().restore(state, self.device)

    # The loop

    def train(self, callbacks: Sequence[Callback] = ()) -> None:
        """Run until the length is reached, or the target, or until a callback returns true.

        Each `callback(algo, itr, row)` is called before the row is written, and may add to it.
        """
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions of (algo, itr, row)")
        logger_state().said.clear()
        logger_state().outside_weights.clear()
        outer, logger_state().algorithm = logger_state().algorithm, self
        try:
            self._start_or_resume(callbacks)
            self._loop(callbacks)
        except BaseException:
            logger_state().row.clear()
            self._close(wait=False)
            raise
        finally:
            logger_state().algorithm = outer
        self._close(wait=True)

    def _loop(self, callbacks: Sequence[Callback]) -> None:
        length, row = self._run_length, self._progress_row
        # A run that stopped early stays stopped, unless its length or its callbacks change.
        names = [getattr(callback, "__name__", type(callback).__name__) for callback in callbacks]
        conditions = [self.n_itr, self.n_timesteps, *names]
        if self._is_finished() or length.stopped_under == conditions:
            logger.log(describe_finish(self, self._is_finished()))
            return
        logger.log(describe_reading(self.policy, self.env))
        with training_bar(self) as advance_bar:
            while not self._is_finished() and length.stopped_under != conditions:
                itr = self.current_itr
                with logger.prefix(f"itr #{itr} | "), one_blas_thread():
                    row.begin(itr, self.total_env_steps)
                    self._before_iteration()
                    samples_data = self._run_iteration(itr)
                    self._after_iteration()

                    stop = self._evaluate_if_due(itr)
                    stop |= row.call_back(callbacks, self, itr)
                    self._pass_on_settings()
                    warn_of_untrained_weights(self)
                    cells = logger_state().row
                    logger.dump_tabular()

                    self.current_itr += 1
                    length.stopped_under = conditions if stop else None
                    row.update_clock()
                    self._save_if_due(itr, samples_data, is_last=stop or self._is_finished())
                    row.update_clock()
                    advance_bar(cells)

    def _run_iteration(self, itr: int) -> SamplesData:
        """Sample, learn and record columns. Pass each batch of paths to `_count_steps`."""
        raise NotImplementedError

    def _before_iteration(self) -> None:
        self._pass_on_policy()

    def _after_iteration(self) -> None:
        self._pass_on_policy()
        self._after_batch()
        getattr(self.sampler, "publish_learned", lambda: None)()
        logger.record_tabular("TotalEnvSteps", self.total_env_steps)

    def _after_batch(self) -> None:
        """The newest batch has been learnt from, and now counts towards `progress`."""
        self._run_length.pending_steps = 0
        refuse_diverged(self.policy, self.current_itr)

    def _close(self, wait: bool) -> None:
        for sampler in (self.sampler, self._run_evaluator.sampler):
            getattr(sampler, "close", lambda: None)()

    # Length and schedules

    @property
    def progress(self) -> float:
        """From 0 to 1 over the length that the run first had, which a resume does not change."""
        return self._run_length.progress(self.current_itr, self.total_env_steps)

    def _is_finished(self) -> bool:
        return is_reached((self.current_itr, self.total_env_steps), (self.n_itr, self.n_timesteps))

    def _count_steps(self, paths: list[Path]) -> int:
        if not self.total_env_steps:
            refuse_unreachable_actions(self.policy, paths)
        self._run_length.pending_steps = n_steps = count_env_steps(
            PathBatch.from_paths(paths), self.env
        )
        self.total_env_steps += n_steps
        return n_steps

    def _rewards_to_learn(self, itr: int, path: Path, rewards: np.ndarray) -> np.ndarray:
        """What `shape_rewards` makes of `rewards`, (T,). Keys that it adds stay in the path."""
        env_rewards, path["rewards"] = path["rewards"], rewards.copy()  # the hook may write to them
        shaped = self.shape_rewards(itr, path)
        path["rewards"] = env_rewards
        if shaped is None:
            raise InputError("shape_rewards must return the rewards to learn from")
        return np.asarray(shaped.detach().cpu() if torch.is_tensor(shaped) else shaped, float)

    # Evaluation

    def _evaluate_if_due(self, itr: int) -> bool:
        """True if the policy meets the target."""
        if not self.eval_interval or (itr + 1) % self.eval_interval:
            return False
        seed = derive_seed(self.seed, "evaluation", itr)
        mean_return = self._run_evaluator.evaluate(
            self._prepare_evaluation, itr, self.eval_episodes, self.discount, self.log_infos, seed
        )
        self._run_evaluator.keep_if_best(mean_return, itr, self._required_entries())
        return self.target_return is not None and mean_return >= self.target_return

    def _n_eval_envs(self) -> int:
        return rows_of_instance(self.eval_env) or min(self.eval_episodes, MAX_ENVS)

    def _prepare_evaluation(self, sampler: VectorizedSampler) -> dict[str, Any]:
        """Further arguments of the evaluation sampler's `obtain_samples`."""
        return {}

    # Snapshots and resume

    def _start_or_resume(self, callbacks: Sequence[Callback]) -> None:
        vars(self).update(current().length)  # a resume may ask for another length
        if run := current().directory:
            arguments = self._given | current_arguments(self, TrainingLoop)
            claim_run(run, self, arguments, self._run_length, bool(callbacks))
        self._set_up(callbacks)
        if run:
            start_or_resume(run, self, self._state_entries)

    def _set_up(self, callbacks: Sequence[Callback] = ()) -> TrainingState:
        """Call `init_opt`, unless that has been done."""
        if self._training_state is None:
            if self._seeds_globals:
                seed_globals(derive_seed(self.seed, "globals"))
            self.init_opt()
            self._training_state = TrainingState(self)
        self._training_state.add(callbacks)
        return self._training_state

    def _save_if_due(self, itr: int, samples_data: SamplesData, is_last: bool) -> bool:
        """True if it wrote a snapshot."""
        if names := files_due(itr, is_last):
            entries = self._required_entries() | self.get_itr_snapshot(itr, samples_data)
            write_snapshot(names, itr, entries, state=self.state_dict())
        return bool(names)

    def _required_entries(self) -> dict[str, Any]:
        """What `rlkit eval` and the other commands need of any snapshot, best.pt too."""
        return {"policy": self.policy, "env": self.env, "max_path_length": self.max_path_length}

    def __getstate__(self) -> dict[str, Any]:
        """What is not saved, and is None until it is needed, is made again by a copy too."""
        caches = (name for name in not_saved(self) if getattr(type(self), name, False) is None)
        return vars(self) | dict.fromkeys(name for name in caches if name.startswith("_"))

    # Attributes that a subclass or a callback changes during a run

    def _pass_on_policy(self) -> None:
        adopt_action_bounds(self.policy, self.env.spec)
        self._change_watch.pass_on_policy(self.policy, (self.sampler, self._run_evaluator.sampler))
        self._change_watch.refuse_stale_optimizers(self)

    def _pass_on_settings(self) -> None:
        self.sampler.batch_size = self.batch_size
        self._change_watch.pass_on_settings(self, self._watched_settings, self._apply_setting)

    def _apply_setting(self, name: str) -> bool:
        """Hand an attribute's new value to the part that acts on it. False if that cannot be."""
        if name == "whole_paths":
            self.sampler.whole_paths = check_bool(name, self.whole_paths)
        elif name == "max_path_length":
            asked = check_optional_int(name, self.max_path_length)
            samplers = (self._run_evaluator.sampler, self.eval_env), (self.sampler, self.env)
            for sampler, env in samplers:
                limit = min(filter(None, (asked, env.spec.max_path_length)), default=None)
                if sampler is not None:
                    self.max_path_length = sampler.max_path_length = limit
        return name in ("whole_paths", "max_path_length")
