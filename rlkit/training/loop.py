"""The iteration loop that all algorithms share: sampler, evaluation, callbacks, snapshots."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_float, check_int, check_optional_int
from rlkit.envs.recipe import make_env
from rlkit.logger.snapshots import files_due, write_snapshot
from rlkit.logger.state import state as logger_state
from rlkit.logger.text import warn
from rlkit.policies.networks import to_numpy
from rlkit.policies.per_agent import policies_in
from rlkit.run.arguments import MAY_CHANGE, summarize
from rlkit.run.context import current, one_blas_thread, resolve_seed
from rlkit.run.keys import Keys
from rlkit.run.names import is_ours
from rlkit.run.plain import Decoder
from rlkit.run.seeds import (
    compact_global_states,
    derive_seed,
    isolated_globals,
    seed_globals,
    set_global_states,
)
from rlkit.run.snapshot import BEST, NEWEST, reporting_damage
from rlkit.run.state import LiveState, callback_key
from rlkit.samplers.episodes import EpisodeTracker
from rlkit.samplers.evaluation import MOST_ENVS
from rlkit.samplers.teams import count_steps
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import record_episodes
from rlkit.training.signature import given_arguments, parameters_of
from rlkit.types import Episode, Path, SamplesData

Callback = Callable[[Any, int, dict[str, Any]], Any]


class _Default(int):
    """A default that can be told from the same number passed by hand."""


DEFAULT_N_ITR = _Default(500)


def check_device(device: Any) -> torch.device:
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError):
        checked = None
    if checked is None or checked.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return checked


class TrainingLoop:
    """A subclass writes `_iterate`.

    n_itr: iterations to run. The default does not apply when n_timesteps is given.
    n_timesteps: stop after the iteration in which this many env steps are reached.
    batch_size: env steps in an iteration.
    max_path_length: a time limit for episodes, besides the env's own.
    discount: the discount factor.
    whole_paths: finish episodes at the end of a batch, instead of going on in the next.
    n_envs: copies of the env that are stepped together.
    sampler_cls: a class to use instead of VectorizedSampler.
    sampler_args: further arguments of the sampler, such as timeout.
    eval_env: evaluate on this env instead of the training env.
    eval_interval: evaluate after every so many iterations.
    eval_episodes: episodes of each evaluation, if there are any: without noise and again with it.
    target_return: stop once the evaluation without noise reaches this mean return.
    log_infos: keys of the env's infos whose sums over each episode are logged.
    reward_metric: mean, sum, min, max or a function, over a team's returns or a vector reward.
    seed: seeds sampling and updates, instead of the run's seed.
    device: where the policy and the baseline learn: cpu, cuda or cuda:N.
    """

    _keys = Keys(
        saved={
            "eval_sampler": "_eval_sampler",
            "episodes": "_episodes",
            "horizon": "_horizon",
            "unlearnt_steps": "_unlearnt_steps",
            "seconds": "_seconds",
            "best_return": "_best_return",
            "stopped_under": "_stopped_under",
        },
        fixed={
            "given": "_given",
            "seeds_globals": "_seeds_globals",
            "sampled_policy": "_sampled_policy",
        },
        transient=("_live", "_passed_on", "_known_weights"),
    )
    _not_saved: tuple[str, ...] = ("n_itr", "n_timesteps", "device", "sampler_args")
    _live: LiveState | None = None
    _known_weights: Collection[torch.Tensor] | None = None
    _passed_on: Mapping[str, Any] = {}
    _settings_of_parts: tuple[str, ...] = ("max_path_length", "whole_paths", "n_envs")
    _state_entries: tuple[str, ...] = ("attributes", "generators", "seeds_taken", "torch_threads")
    _given: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._given = summarize(given_arguments(cls, args, kwargs))
        return self

    def __init__(
        self,
        env: Any,
        policy: Any,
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
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        target_return: float | None = None,
        log_infos: Sequence[str] = (),
        reward_metric: Any = None,
        seed: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.n_timesteps = check_optional_int("n_timesteps", n_timesteps)
        unlimited = self.n_timesteps and (n_itr is None or isinstance(n_itr, _Default))
        self.n_itr = None if unlimited else check_int("n_itr", n_itr)
        self.discount = check_float("discount", discount, 0, 1)
        self.eval_interval = check_optional_int("eval_interval", eval_interval)
        if self.eval_interval is None and not (eval_env is None and target_return is None):
            self.eval_interval = 1
        self.eval_episodes = check_int("eval_episodes", eval_episodes)
        self.target_return = target_return and check_float("target_return", target_return)
        self.log_infos = (log_infos,) if isinstance(log_infos, str) else tuple(log_infos)
        self.device = check_device(current().device or device)
        self.seed = resolve_seed(seed, "algorithm")
        self._seeds_globals = seed is not None

        self.env, self.policy = make_env(env, reward_metric=reward_metric), self._on_device(policy)
        self.eval_env = (
            self.env if eval_env is None else make_env(eval_env, reward_metric=reward_metric)
        )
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
        self._eval_sampler = self._make_eval_sampler(options) if self.eval_interval else None

        self._sampled_policy = policy
        self._refuse_stale_optimizers()

        self.current_itr = 0
        self.total_env_steps = 0
        self._episodes = EpisodeTracker()
        self._horizon = self.n_itr, self.n_timesteps
        self._unlearnt_steps = 0  # those of the batch in hand, which progress does not count yet
        self._seconds = 0.0
        self._best_return = -math.inf
        self._stopped_under: list[Any] | None = None
        self._passed_on = {name: getattr(self, name) for name in self._settings_of_parts}

    def _on_device(self, part: Any) -> Any:
        if not isinstance(part, torch.nn.Module):
            return part
        devices = [weight.device for weight in part.parameters()]
        part.to(self.device)
        if devices != [weight.device for weight in part.parameters()]:
            for held in (value for module in part.modules() for value in vars(module).values()):
                if isinstance(held, torch.optim.Optimizer):
                    held.load_state_dict(held.state_dict())  # which moves its state to its weights
        return part

    def _make_eval_sampler(self, options: dict[str, Any]) -> VectorizedSampler:
        shared = ("max_path_length", "n_parallel", "backend", "timeout", "max_restarts")
        sampler = VectorizedSampler(
            self.eval_env,
            self.policy,
            batch_size=1,
            n_envs=self._n_eval_envs(),
            whole_paths=False,
            seed=derive_seed(self.seed, "evaluation"),
            **{name: options[name] for name in shared if name in options},
        )
        sampler._require_time_limit(" to evaluate on it")
        return sampler

    def init_opt(self) -> None:
        """Build optimizers and whatever else training needs. A resume then restores them."""

    def obtain_samples(self, itr: int) -> list[Path]:
        self._pass_on_settings()
        return self.sampler.obtain_samples(itr)

    def _pass_on_settings(self) -> None:
        """A callback or a subclass may change an argument that one of the parts acts on."""
        self.sampler.batch_size = self.batch_size
        for name, before in self._passed_on.items():
            if getattr(self, name) != before and not self._apply_setting(name):
                warn(f"{name} cannot change once the algorithm is built, so it stays {before}")
                setattr(self, name, before)
        self._passed_on = {name: getattr(self, name) for name in self._settings_of_parts}

    def _apply_setting(self, name: str) -> bool:
        """Hand the attribute's new value to the parts. False if they cannot follow it."""
        if name == "whole_paths":
            self.sampler.whole_paths = check_bool(name, self.whole_paths)
        elif name == "max_path_length":
            asked = check_optional_int(name, self.max_path_length)
            for sampler, env in (self._eval_sampler, self.eval_env), (self.sampler, self.env):
                limit = min(filter(None, (asked, env.spec.max_path_length)), default=None)
                if sampler is not None:
                    self.max_path_length = sampler.max_path_length = limit
        return name in ("whole_paths", "max_path_length")

    def shape_rewards(self, itr: int, path: Path) -> Any:
        """The rewards to learn from, one for each step. What is logged stays the env's own."""
        return path["rewards"]

    def log_diagnostics(self, paths: list[Path]) -> None:
        """Record columns of your own."""

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        """What `load_snapshot` will give. An override adds to these entries."""
        return {"itr": itr, **self._standing_entries()}

    def _standing_entries(self) -> dict[str, Any]:
        """What the commands need of any snapshot, best.pt too."""
        return {"policy": self.policy, "env": self.env, "max_path_length": self.max_path_length}

    def _iterate(self, itr: int) -> SamplesData:
        """Sample, learn and record columns. Pass the paths to `_count_steps`."""
        raise NotImplementedError

    def train(self, callbacks: Sequence[Callback] = ()) -> None:
        """Run until the length is reached, or the target, or until a callback returns true.

        Each `callback(algo, itr, row)` is called before the row is written, and may add to it.
        """
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions of (algo, itr, row)")
        logger_state().said.clear()
        try:
            self._begin(callbacks)
            # A run that stopped itself stays stopped, unless it is asked for something new.
            terms = [self.n_itr, self.n_timesteps, *map(_name, callbacks)]
            while not self._at_end() and self._stopped_under != terms:
                with logger.prefix(f"itr #{self.current_itr} | "), one_blas_thread():
                    self._run_iteration(callbacks, terms)
        except BaseException:
            logger_state().row.clear()
            self._close(wait=False)
            raise
        self._close(wait=True)

    def _close(self, wait: bool) -> None:
        for sampler in (self.sampler, self._eval_sampler):
            getattr(sampler, "close", lambda: None)()

    @property
    def progress(self) -> float:
        """From 0 to 1 over the length that the run first had, which a resume does not change."""
        counts = self.current_itr, self.total_env_steps - self._unlearnt_steps
        return min(
            1, max(n / length for n, length in zip(counts, self._horizon, strict=True) if length)
        )

    def _begin(self, callbacks: Sequence[Callback]) -> None:
        context = current()
        vars(self).update(context.length)
        if run := context.directory:
            run.claim(type(self).__name__, self._arguments())
        self._prepare(callbacks)
        if run is None:
            return
        if run.snapshot is not None:
            if "state" not in run.snapshot["resume"]:
                raise InputError(f"{run.path} holds a run that was not made by train()")
            if is_ours(type(self)) and not callbacks:  # then nothing changes its arguments
                run.check_snapshot_arguments(run.metadata["arguments"].keys() - set(MAY_CHANGE))
            with reporting_damage(run.path / NEWEST):
                state = Decoder(trusted=True).decode(run.snapshot["resume"]["state"])
            unknown = sorted(state.keys() - set(self._state_entries))
            if unknown and is_ours(self.load_state_dict):
                raise InputError(
                    f"cannot resume: the snapshot holds {unknown[0]!r} from an override of "
                    f"state_dict, but {type(self).__name__} has no load_state_dict to take it"
                )
            self.load_state_dict(state)
            run.skip_to_snapshot()
            logger.log(f"Loaded the snapshot of iteration {run.snapshot['itr']}")
        run.start()
        run.update()

    def _prepare(self, callbacks: Sequence[Callback] = ()) -> LiveState:
        if self._live is None:
            if self._seeds_globals:
                seed_globals(derive_seed(self.seed, "globals"))
            self.init_opt()
            named: dict[str, Any] = {}
            for callback in callbacks:
                key = f"callback {callback_key(callback)}"
                named[f"{key} {len(named)}" if key in named else key] = callback
            self._live = LiveState(self, named, warn)
        return self._live

    def _arguments(self) -> dict[str, Any]:
        bases = [base for base in type(self).__mro__ if issubclass(base, TrainingLoop)]
        names = [name for base in bases for name in parameters_of(base) if hasattr(self, name)]
        names = [name for name in names if name not in getattr(self, "_not_arguments", ())]
        return self._given | summarize({name: getattr(self, name) for name in names})

    def _at_end(self) -> bool:
        return self.current_itr >= (self.n_itr or math.inf) or self.total_env_steps >= (
            self.n_timesteps or math.inf
        )

    def _run_iteration(self, callbacks: Sequence[Callback], terms: list[Any]) -> None:
        itr, start = self.current_itr, perf_counter()
        logger_state().iteration = object()  # no record from before outlives this, as in a resume
        logger.record_tabular("Iteration", itr)
        logger.record_tabular("TotalEnvSteps", self.total_env_steps)  # for its place in the row
        self._follow_policy()
        samples_data = self._iterate(itr)
        self._follow_policy()
        logger.record_tabular("TotalEnvSteps", self.total_env_steps)
        self._unlearnt_steps = 0
        self._refuse_diverged()
        stop = bool(self.eval_interval and (itr + 1) % self.eval_interval == 0) and self._evaluate()
        logger.record_tabular("Time", self._seconds + perf_counter() - start)
        logger.record_tabular("ItrTime", perf_counter() - start)
        for callback in callbacks:
            stop |= bool(callback(self, itr, dict(logger_state().row)))
        self._pass_on_settings()
        logger.dump_tabular()

        self.current_itr += 1
        self._stopped_under = terms if stop else None
        self._seconds += perf_counter() - start
        start = perf_counter()
        if names := files_due(itr, last=stop or self._at_end()):
            params = self._standing_entries() | self.get_itr_snapshot(itr, samples_data)
            write_snapshot(names, itr, params, state=self.state_dict())
            self._snapshot_written()
        self._seconds += perf_counter() - start

    def _snapshot_written(self) -> None:
        """Files that only the earlier snapshots needed may go."""

    def _count_steps(self, paths: list[Path]) -> None:
        self._unlearnt_steps = count_steps(paths)
        self.total_env_steps += self._unlearnt_steps

    def _shaped(self, itr: int, path: Path) -> np.ndarray:
        paid = path["rewards"]
        path["rewards"] = paid.copy()  # the hook may write into it
        shaped = self.shape_rewards(itr, path)
        path["rewards"] = paid
        if shaped is None:
            raise InputError("shape_rewards must return the rewards to learn from")
        return np.asarray(shaped.detach().cpu() if torch.is_tensor(shaped) else shaped, float)

    def _update_obs_stats(self, paths: list[Path]) -> None:
        by_agent = getattr(self.policy, "_by_agent", {})
        for policy in policies_in(self.policy):
            own = [p for p in paths if by_agent.get(p.get("agent_id"), policy) is policy]
            if own and (stats := getattr(policy, "obs_stats", None)) is not None:
                stats.update(np.concatenate([path["observations"] for path in own]))

    def _follow_policy(self) -> None:
        """A subclass may put another object in `self.policy`, as when it undoes an update."""
        for sampler in (self.sampler, self._eval_sampler):
            if sampler and getattr(sampler, "policy", None) is self._sampled_policy:
                sampler.policy = self.policy
        self._sampled_policy = self.policy
        self._refuse_stale_optimizers()

    def _refuse_stale_optimizers(self) -> None:
        """Or weights that have replaced others would silently never move."""
        parts = self.policy, getattr(self, "baseline", None)
        weights = {w for p in parts if isinstance(p, torch.nn.Module) for w in p.parameters()}
        known = weights if self._known_weights is None else set(self._known_weights)
        if known != weights:
            optimizers = (v for v in vars(self).values() if isinstance(v, torch.optim.Optimizer))
            held = {
                w for each in optimizers for group in each.param_groups for w in group["params"]
            }
            if held & (known - weights) and any(w.requires_grad for w in weights - known - held):
                raise InputError(
                    "the policy or the baseline has other weights than the optimizer was made for, "
                    "so they would never learn. Pass it to the algorithm's constructor, copy its "
                    "weights with load_state_dict, or replace the optimizer too"
                )
        self._known_weights = weights

    def _refuse_diverged(self) -> None:
        """Stop before a useless policy replaces the last good snapshot."""
        weights = self.policy.named_parameters() if isinstance(self.policy, torch.nn.Module) else ()
        for name, weight in weights:
            if not np.isfinite(to_numpy(weight.float())).all():
                raise InputError(
                    f"the update of iteration {self.current_itr} made the policy's {name} nan or "
                    "infinite; check the loss, or take smaller steps"
                )

    def _n_eval_envs(self) -> int:
        return min(self.eval_episodes, MOST_ENVS)

    def _evaluation_episodes(self, sampler: Any) -> Iterator[list[Episode]]:
        """Those without noise, and then those with it."""
        for deterministic in (True, False):
            paths = sampler.obtain_samples(
                self.current_itr, n_paths=self.eval_episodes, deterministic=deterministic, log=False
            )
            yield EpisodeTracker().add(paths, self.discount, self.eval_env)

    def _evaluate(self) -> bool:
        """Record the Eval columns and keep the best policy. True if it meets the target."""
        start = perf_counter()
        with isolated_globals(derive_seed(self.seed, "evaluation", self.current_itr)):
            plain, noisy = self._evaluation_episodes(self._eval_sampler)
        for prefix, episodes in ("Eval", plain), ("EvalStochastic", noisy):
            with logger.tabular_prefix(prefix):
                record_episodes(episodes, self.log_infos)
        score = sum(episode["return"] for episode in plain) / len(plain)
        logger.record_tabular("EvalTime", perf_counter() - start)
        if score > self._best_return:
            self._best_return = score
            params = self._standing_entries()
            write_snapshot([BEST], self.current_itr, params | {"eval_return": score})
        return self.target_return is not None and score >= self.target_return

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs: what the algorithm holds, and the global generators."""
        return {
            "attributes": self._prepare().capture(self.device),
            "generators": compact_global_states(),
            "seeds_taken": dict(current().seeds_taken),
            "torch_threads": torch.get_num_threads(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prepare().restore(state["attributes"], self.device)
        set_global_states(state["generators"])
        current().seeds_taken.update(state["seeds_taken"])
        torch.set_num_threads(state["torch_threads"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None, "_known_weights": None}


def _name(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)
