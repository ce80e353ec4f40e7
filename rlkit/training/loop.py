"""The loop over iterations that every algorithm runs in."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch

from rlkit import logger
from rlkit.arrays import all_finite, all_on_host, as_array, copied, on_host
from rlkit.baselines.base import join_rewards
from rlkit.checks import InputError, check_bool, check_float, check_int, check_optional_int
from rlkit.data.episodes import EpisodeTracker, count_env_steps
from rlkit.data.paths import PathBatch
from rlkit.envs.makers import env_for
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.envs.tasks.multitask import refuse_other_order
from rlkit.envs.wrappers.learned import refuse_unnormalized
from rlkit.logger.state import state as logger_state
from rlkit.networks.policies.per_agent import policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.untrained import warn_of_untrained_weights
from rlkit.run.arguments import summarize
from rlkit.run.compilers import STEPS_WORTH_COMPILING, chosen_compiler
from rlkit.run.context import current, one_blas_thread, resolve_seed, sparing_old_objects
from rlkit.run.learners import Learners
from rlkit.run.object_contents import not_saved
from rlkit.run.seeds import derive_seed, seed_globals
from rlkit.samplers.teams import check_opponent
from rlkit.samplers.vectorized import VectorizedSampler, whole_paths_for
from rlkit.training.action_bounds import adopt_action_bounds
from rlkit.training.claim import claim_run
from rlkit.training.devices import check_device, check_precision, computing_on, on_device
from rlkit.training.env_notes import describe_observations, refuse_unreachable_actions
from rlkit.training.evaluation import UNNAMED, Evaluator, evaluation_envs
from rlkit.training.learners import (
    PooledEpisodes,
    copy_weights_of_learner_0,
    count_steps_of_all,
    forget_envs,
    in_learner_0,
    own_device,
    pool_iteration,
    refuse_unpooled,
    tidy_replays_of_former_learners,
)
from rlkit.training.progress import (
    DEFAULT_N_ITR,
    Callback,
    Clock,
    Pruning,
    RunLength,
    call_back,
    check_callbacks,
    check_length,
    describe_finish,
    is_reached,
    training_bar,
)
from rlkit.training.reward_scales import RewardScales
from rlkit.training.settings import (
    read_settings,
    refuse_stale_optimizers,
    restoring_settings,
    setting,
)
from rlkit.training.signature import current_arguments, given_arguments, unnamed
from rlkit.training.snapshots import STATE_ENTRIES, TrainingState, start_or_resume
from rlkit.types import Array, Path, Policy, SamplesData


class TrainingLoop:
    """Calls `run_iteration`, which a subclass writes, and then evaluates, logs and saves.

    n_itr: iterations to run. The default does not apply when n_timesteps is given.
    n_timesteps: stop after the iteration in which this many env steps are reached.
    batch_size: env steps in an iteration.
    max_path_length: a time limit for episodes, besides the env's own.
    discount: the discount factor.
    whole_paths: finish episodes at the end of a batch, instead of going on in the next.
        By default they are finished, except on a simulator.
    n_envs: copies of the env that are stepped together.
    sampler_cls: a class to use instead of VectorizedSampler.
    sampler_args: further arguments of the sampler, such as timeout.
    eval_env: evaluate on this env. An id gets the training env's wrappers, and if it is the same
        id, its arguments. In a dict of named envs, each has its columns and the first decides.
    eval_env_args: arguments of the evaluation's env, over those that it has; {} for none. For
        named envs, a dict of those by name.
    eval_interval: evaluate after every so many iterations.
    eval_episodes: episodes of each evaluation, with deterministic and again with drawn actions.
    eval_opponent: who has the other seats when a game is evaluated: random, self or a policy. The
        default is random if the agents take turns, and otherwise self.
    target_return: stop once the deterministic evaluation reaches this mean return.
    log_infos: keys of the env's infos whose sums over each episode are logged.
    reward_metric: mean, sum, min, max or a function, over a team's returns or a vector reward.
    seed: seeds sampling and updates, instead of the run's seed.
    device: where the policy and the baseline learn: cpu, cuda or cuda:N.
    precision: of the networks' products on a GPU: float32, tf32 or bfloat16.
    """

    # The arguments of a base class that do not apply to this one, each with the reason.
    refused_arguments: ClassVar[dict[str, str]] = {}
    # Whether several learners can train it. A subclass that cannot be pooled sets this to False.
    allows_several_learners: ClassVar[bool] = True
    _not_saved: tuple[str, ...] = ("n_itr", "n_timesteps", "device", "sampler_args")
    _not_saved += ("_given", "_seeds_globals", "_training_state", "_replaced_networks")
    _not_saved += ("_own_steps", "_torch_seed")
    _state_entries: ClassVar[tuple[str, ...]] = STATE_ENTRIES  # those that `state_dict` gives
    _evaluator_class: ClassVar[type[Evaluator]] = Evaluator
    _training_state: TrainingState | None = None
    _replaced_networks: dict[str, object] | None = None  # since the last iteration, by attribute
    _reward_scales: RewardScales | None = None  # only for several tasks
    _own_steps = 0  # this learner's steps for the current row, with one for each agent of a team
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
        batch_size: int = 5000,
        max_path_length: int | None = None,
        discount: float = 0.99,
        whole_paths: bool | None = None,
        n_envs: int | None = None,
        sampler_cls: type | None = None,
        sampler_args: dict[str, Any] | None = None,
        eval_env: Any = None,
        eval_env_args: dict[str, Any] | None = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        eval_opponent: str | Policy | None = None,
        target_return: float | None = None,
        log_infos: Sequence[str] = (),
        reward_metric: Any = None,
        seed: int | None = None,
        device: str = "cpu",
        precision: str = "float32",
    ) -> None:
        learners = current().learners
        refuse_unpooled(type(self), sampler_cls, learners)
        self.n_itr, self.n_timesteps = check_length(n_itr, n_timesteps)
        self.discount = check_float("discount", discount, 0, 1)
        self.eval_interval = check_optional_int("eval_interval", eval_interval)
        has_eval_env = eval_env is not None or eval_env_args is not None
        needs_evaluation = has_eval_env or eval_opponent is not None or target_return is not None
        if self.eval_interval is None and needs_evaluation:
            self.eval_interval = 1
        self.eval_episodes = check_int("eval_episodes", eval_episodes)
        self.target_return = target_return and check_float("target_return", target_return)
        if not isinstance(log_infos, Iterable):
            raise InputError(f"log_infos takes the keys of the infos to log, not {log_infos!r}")
        self.log_infos: Sequence[str] = (
            (log_infos,) if isinstance(log_infos, str) else tuple(log_infos)
        )
        self.device = own_device(check_device(current().device or device), learners)
        self.precision = check_precision(precision)
        self.seed = resolve_seed(seed, "algorithm")
        self._seeds_globals, self._torch_seed = seed is not None, torch.initial_seed()

        self.env = make_env(env, reward_metric=reward_metric)
        self.policy = on_device(policy, self.device)
        for member in policies_in(policy):
            if isinstance(member, StochasticPolicy):
                member.prepare_layers()
        eval_envs = {UNNAMED: self.env}
        if has_eval_env:
            eval_envs = evaluation_envs(self.env, eval_env, eval_env_args)
            for name, each in eval_envs.items():
                eval_envs[name] = env_for(policy, make_env(each, reward_metric=reward_metric))
                refuse_unnormalized(self.env.normalizer_names, eval_envs[name].normalizer_names)
                refuse_other_order(list(self.env.tasks), list(each.tasks))
        self.eval_env: EnvRecipe = next(iter(eval_envs.values()))
        self.eval_opponent = eval_opponent
        for each in eval_envs.values():
            check_opponent(eval_opponent, each)
        self.sampler_cls, self.sampler_args = sampler_cls, dict(sampler_args or {})
        options = {
            "batch_size": batch_size,
            "max_path_length": max_path_length,
            "n_envs": n_envs,
            "whole_paths": whole_paths_for(self.env, whole_paths),
            "seed": derive_seed(self.seed, "sampler"),
            **self.sampler_args,
        }
        options |= {"shared": True} if learners.count > 1 else {}
        self.sampler = (sampler_cls or VectorizedSampler)(self.env, policy, **options)
        for name in "batch_size", "max_path_length", "n_envs", "whole_paths":
            vars(self)[name] = getattr(self.sampler, name, options[name])
        self._run_evaluator = self._evaluator_class()
        if self.eval_interval or (current().scorer and current().scorer.evaluates):
            self._run_evaluator.make_samplers(self, eval_envs, policy, options)
        adopt_action_bounds(policy, self.env)

        self.current_itr = 0
        self.total_env_steps = 0
        self._episodes = PooledEpisodes() if learners.count > 1 else EpisodeTracker()
        self._run_length = RunLength((self.n_itr, self.n_timesteps))
        self._run_clock = Clock()
        if (columns := self.env.task_columns) and self.env.origin.source.scale_rewards:
            self._reward_scales = RewardScales(columns)

    # The loop

    def train(self, callbacks: Sequence[Callback] = ()) -> None:
        """Run until the length is reached, or the target, or until a callback returns true.

        Each `callback(algo, itr, row)` is called before the row is written, and may add to it.
        If one raises Optuna's `TrialPruned`, that follows the row and its snapshot.
        """
        with self._open_run(callbacks) as snapshots:
            length, clock = self._run_length, self._run_clock
            # A run that stopped early stays stopped, unless its length or its callbacks change.
            names = [getattr(each, "__name__", type(each).__name__) for each in callbacks]
            conditions = [*self._limits_of_run(), *names]
            if done := self._is_finished() or length.stopped_under == conditions:
                logger.log(describe_finish(self, self._is_finished(), *self._longer_length()))
                return
            logger.log(describe_observations(self.policy, self.env))
            learners = current().learners
            own: list[Callback] = [self._run_evaluator, clock]  # these add to the row
            callbacks = [*([in_learner_0(own)] if learners.are_pooling else own), *callbacks]
            pruning = Pruning()
            callbacks = [pruning.watching(each) for each in (*callbacks, self._score_for_search)]
            bar = training_bar(self, self._share_done)
            with bar as console, sparing_old_objects(self._is_long_run()):
                while not done:
                    itr = self.current_itr
                    with logger.prefix(f"itr #{itr} | "), one_blas_thread():
                        clock.begin_row(itr, self.total_env_steps)
                        with self._around_iteration():
                            samples_data = self.run_iteration(itr)
                        if learners.are_pooling:
                            pool_iteration(self, snapshots, self._own_steps, learners)
                            self._own_steps = 0
                        stop = learners.any(call_back(callbacks, self, itr))
                        warn_of_untrained_weights(self)
                        row = logger_state().row
                        logger.dump_tabular()

                        self.current_itr += 1
                        length.stopped_under = conditions if stop and not pruning.error else None
                        done = stop or self._is_finished()
                        clock.add_elapsed_time()
                        snapshots.save_if_due(self, itr, samples_data, is_last=done)
                        clock.add_elapsed_time()
                        console(self, itr, row)
                        del samples_data  # or two batches would be in memory at once
            if pruning.error:
                raise pruning.error

    @property
    def progress(self) -> float:
        """From 0 to 1 over the length that the run first had, which a resume does not change."""
        return self._run_length.progress(self.current_itr, self.total_env_steps)

    @property
    def learners(self) -> Learners:
        """The run's learners, through which a subclass pools whatever moves a weight."""
        return current().learners

    # The hooks that a subclass may override

    def init_opt(self) -> None:
        """Build optimizers and whatever else training needs. A resume then restores them."""

    def run_iteration(self, itr: int) -> SamplesData:
        """Sample, learn and record columns for one row. `get_itr_snapshot` gets what this returns.

        An override that does not call this adds its own env steps to `total_env_steps`: with
        several learners, their `learners.sum`.
        """
        raise NotImplementedError

    def obtain_samples(self, itr: int) -> list[Path]:
        """Return a batch of paths from `self.sampler`."""
        return self.sampler.obtain_samples(itr)

    def transform_rewards(self, rewards: Array) -> Array:
        """Return a function of each reward, (N,), such as its sign. `shape_rewards` gets these.

        The rewards of all paths come at once, as tensors if the env gives those. Leave them as
        they are.
        """
        return rewards

    def shape_rewards(self, itr: int, path: Path) -> Array:
        """Return the rewards to learn from, (T,). The logged returns stay the env's own."""
        return path["rewards"]

    def log_diagnostics(self, paths: list[Path]) -> None:
        """Record columns of your own."""

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        """Return what `load_snapshot` will give. An override adds to these entries."""
        return {"itr": itr, **self.get_policy_snapshot()}

    def get_policy_snapshot(self) -> dict[str, Any]:
        """Return the entries of every snapshot, best.pt too, from which `rlkit eval` works."""
        return {"policy": self.policy, "env": self.env, "max_path_length": self.max_path_length}

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resume needs: what the algorithm holds, and the global generators."""
        state = self._set_up()
        read_settings(self)
        return state.capture(self.device)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        training_state = self._set_up()
        with restoring_settings(self):
            training_state.restore(state, self.device)

    # What the built-in iterations share

    def _count_steps(self, paths: PathBatch) -> int:
        """Add all learners' new env steps to `total_env_steps`, and return their number."""
        is_first = not self.total_env_steps
        if (learners := current().learners).are_pooling:
            self._own_steps += paths.n_steps
            seed = self._torch_seed if is_first else None
            n_steps = count_steps_of_all(paths, self.env, seed, learners)
        else:
            n_steps = count_env_steps(paths, self.env)
        if is_first:
            refuse_unreachable_actions(self.policy, paths)
        self._run_length.learnt_steps = self.total_env_steps
        self.total_env_steps += n_steps
        return n_steps

    def _refuse_diverged(self) -> None:
        """Stop before a useless policy acts, or replaces the last good snapshot."""
        weights = self.policy.named_parameters() if isinstance(self.policy, torch.nn.Module) else ()
        verdicts = {
            k: all_finite(on_host(w)) if w.is_cpu else w.isfinite().all() for k, w in weights
        }
        for name, is_finite in all_on_host(verdicts).items():
            if not is_finite:
                raise InputError(
                    f"the update of iteration {self.current_itr} made the policy's {name} nan or "
                    "infinite; check the loss, or take smaller steps"
                )

    def _shaped_rewards(self, itr: int, paths: PathBatch, rewards: Array) -> Array:
        """Return what the two hooks make of `rewards`, (N,). The paths keep new keys."""
        rewards = self.transform_rewards(rewards)
        if not self._shapes_rewards():
            return rewards
        shaped, parts = [], np.split(copied(on_host(rewards)), paths.stops[:-1])
        for path, part in zip(paths, parts, strict=True):
            env_rewards, path["rewards"] = path["rewards"], part  # the hook may write to them
            if (its_rewards := self.shape_rewards(itr, path)) is None:
                raise InputError("shape_rewards must return the rewards to learn from")
            path["rewards"] = env_rewards
            shaped.append(copied(as_array(its_rewards)))  # the hook may reuse its array
        return join_rewards(paths, shaped)

    def _scaled(self, paths: PathBatch, rewards: Array, are_new: bool = True) -> Array:
        """Bring the `rewards` (N,) of several tasks to one scale, which new ones first update."""
        if (scales := self._reward_scales) is None:
            return rewards
        observations = paths.steps["observations"]
        if are_new:
            scales.update([{"observations": observations, "rewards": rewards}])
        return scales.scaled(observations, rewards)

    def _shapes_rewards(self) -> bool:
        """Whether `shape_rewards` is overridden, on the class or on this object."""
        return getattr(self.shape_rewards, "__func__", None) is not TrainingLoop.shape_rewards

    # Before and after the loop, and around each iteration

    def _is_finished(self) -> bool:
        return is_reached((self.current_itr, self.total_env_steps), (self.n_itr, self.n_timesteps))

    def _limits_of_run(self) -> list[int | None]:
        return [self.n_itr, self.n_timesteps]

    def _settle_length(self) -> None:
        """Refuse a length that does not suit what has been done, before a resume records it."""

    def _longer_length(self) -> tuple[str, int]:
        """The argument that makes a finished run go on, and a value for it."""
        if self.n_itr is None or self.total_env_steps >= (self.n_timesteps or math.inf):
            return "n_timesteps", 2 * max(self.n_timesteps or 0, self.total_env_steps)
        return "n_itr", 2 * max(self.n_itr, self.current_itr)

    def _share_done(self) -> float:
        """Of the length that the run has now, for the progress bar."""
        pairs = (self.current_itr, self.n_itr), (self.total_env_steps, self.n_timesteps)
        return max(count / (end or math.inf) for count, end in pairs)

    def _share_after(self, itr: int) -> float:
        """What `_share_done` will be, once the iteration that has just learnt is counted."""
        return max(self._share_done(), (itr + 1) / (self.n_itr or math.inf))

    def _score_for_search(self, _: object, itr: int, row: dict[str, Any]) -> None:
        if scorer := current().scorer:
            scorer.check(itr, self._share_after(itr), row)

    def _is_evaluation_due(self, itr: int) -> bool:
        scorer = current().scorer
        if scorer and scorer.evaluates and scorer.count_due(itr, self._share_after(itr)):
            return True
        return bool(self.eval_interval and (itr + 1) % self.eval_interval == 0)

    def _is_long_run(self) -> bool:
        """Whether compiled updates would save more time than their first compilation takes."""
        return self._planned_steps(self.batch_size) >= STEPS_WORTH_COMPILING

    def _planned_steps(self, steps_per_itr: int) -> float:
        """The env steps of the length that the run first had."""
        n_itr, n_timesteps = self._run_length.horizon
        return min(n_timesteps or math.inf, (n_itr or math.inf) * steps_per_itr)

    @contextmanager
    def _open_run(self, callbacks: Sequence[Callback]) -> Iterator[TrainingState]:
        """Start the run or resume it, and close the samplers after the block."""
        check_callbacks(callbacks)
        logger_state().said.clear()
        logger_state().outside_weights.clear()
        outer, logger_state().algorithm = logger_state().algorithm, self
        asked = current().compiler
        try:
            vars(self).update(current().length)  # a resume may ask for another length
            if run := current().directory:
                arguments = self._given | current_arguments(self, TrainingLoop)
                arguments |= self._run_evaluator.named_arguments()
                claim_run(run, self, arguments, self._run_length, bool(callbacks))
            current().compiler = chosen_compiler(asked, self._is_long_run())
            if run:
                run.metadata["settings"]["compiler"] = current().compiler
            (state := self._set_up()).add(callbacks)
            if run:
                start_or_resume(run, self, self._state_entries)
                self._begin_together(run.n_saved_learners, state)
                if run.resumed and not self.learners.rank:
                    tidy_replays_of_former_learners(run, state, self.learners.count)
            with computing_on(self.device, self.precision):
                yield state
        except BaseException as error:
            if isinstance(error, Exception):
                self.learners.report_failure(error)
            logger_state().row.clear()
            raise
        finally:
            logger_state().algorithm, current().compiler = outer, asked
            for sampler in self.sampler, *self._run_evaluator.samplers:
                if hasattr(sampler, "close"):  # a user's may lack it
                    sampler.close()
        self.learners.has_trained = True

    def _begin_together(self, n_saved: int | None, state: TrainingState) -> None:
        """Give the learners equal weights, and whatever a snapshot of `n_saved` ones does not."""
        learners = current().learners
        if n_saved not in (None, learners.count):
            forget_envs(self.sampler, self._episodes, n_saved, learners.count)
        if learners.rank and n_saved != learners.count:
            seed_globals(derive_seed(self.seed, "learner", learners.rank, self.current_itr))
        if learners.are_pooling:
            copy_weights_of_learner_0(self, state, learners)

    def _set_up(self) -> TrainingState:
        """Call `init_opt`, unless that has been done, and find all that snapshots must hold."""
        if self._training_state is None:
            if self._seeds_globals:
                seed_globals(derive_seed(self.seed, "globals"))
            self.init_opt()
            read_settings(self)
            self._training_state = TrainingState(self)
        return self._training_state

    @contextmanager
    def _around_iteration(self) -> Iterator[None]:
        """Do what every iteration needs, whoever wrote `run_iteration`. Subclasses add to this.

        An iteration is refused if it could not learn, or if it has broken the policy.
        """
        # A new network's optimizer may be assigned after it, so this check has waited until now.
        if replaced := self._replaced_networks:
            networks = [getattr(self, name) for name in replaced]
            refuse_stale_optimizers(replaced.values(), networks, vars(self).values())
            self._replaced_networks = None
        self._run_length.learnt_steps = self.total_env_steps
        try:
            yield
        finally:
            self._run_length.learnt_steps = None
        self._refuse_diverged()
        if isinstance(self.sampler, VectorizedSampler):
            self.sampler.publish_learned()
        logger.record_tabular("TotalEnvSteps", self.total_env_steps)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own caches, which are the unsaved attributes that begin as None."""
        caches = (name for name in not_saved(self) if getattr(type(self), name, False) is None)
        return vars(self) | dict.fromkeys(name for name in caches if name.startswith("_"))

    # The attributes whose new values go to the samplers

    def _note_replacement(self, name: str) -> None:
        self._replaced_networks = {name: getattr(self, name)} | (self._replaced_networks or {})

    def _pass_on_policy(self, policy: Policy) -> Policy:
        adopt_action_bounds(policy, self.env)
        for sampler in self.sampler, *self._run_evaluator.samplers:
            if getattr(sampler, "policy", None) is self.policy:
                sampler.policy = policy
        self._note_replacement("policy")
        return policy

    def _pass_on_batch_size(self, batch_size: int) -> int:
        self.sampler.batch_size = batch_size = check_int("batch_size", batch_size)
        return batch_size

    def _pass_on_whole_paths(self, whole_paths: bool) -> bool:
        self.sampler.whole_paths = whole_paths = check_bool("whole_paths", whole_paths)
        return whole_paths

    def _pass_on_max_path_length(self, max_path_length: int | None) -> int | None:
        asked = check_optional_int("max_path_length", max_path_length)
        evaluating = [(sampler, sampler.env) for sampler in self._run_evaluator.samplers]
        for sampler, env in *evaluating, (self.sampler, self.env):
            limit = min(filter(None, (asked, env.spec.max_path_length)), default=None)
            sampler.max_path_length = limit
        return limit

    policy: Policy = setting(_pass_on_policy)
    batch_size: int = setting(_pass_on_batch_size, of_sampler=True)
    whole_paths: bool = setting(_pass_on_whole_paths, of_sampler=True)
    max_path_length: int | None = setting(_pass_on_max_path_length, of_sampler=True)
    n_envs: int = setting(of_sampler=True)
