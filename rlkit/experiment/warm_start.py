"""Starting a new run from the networks of a saved one.

The new run builds networks of the same shape for its own env, and the saved weights and statistics
are loaded into those before the algorithm is made. The target networks follow once it is made.
Optimizers, schedules and the replay start afresh. The env's settings are in warm_start_env.py.
"""

import filecmp
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from torch import nn

from rlkit import logger
from rlkit.baselines.linear import LinearFeatureBaseline
from rlkit.checks import InputError
from rlkit.envs.observation_layout import for_convolutions
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, have_same_layout
from rlkit.envs.wrappers.learned import learned_with, note_learned
from rlkit.experiment.presets.algorithms import ALGORITHMS, Algorithm, Network, setting_for
from rlkit.networks.policies.per_agent import AgentPolicies, policies_in
from rlkit.networks.rebuildable import BuiltInModule
from rlkit.results.loading import load_snapshot, raw_actions_of, snapshot_file
from rlkit.run.arguments import summarize
from rlkit.run.directory import INITIAL, FollowedDirectory, RunDirectory
from rlkit.run.files import replace_file
from rlkit.run.nested import Settings

# Arguments that say how a network learns. The new run has its own.
_OF_FITTING = (
    *("learning_rate", "n_epochs", "minibatch_size"),
    *("holdout_share", "patience", "max_epochs"),
)
_MAY_DIFFER = (*_OF_FITTING, "learn_std", "min_std")


class SavedNetworks:
    """The policy of a snapshot, and the networks that learnt with it. No stored code is run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved = load_snapshot(path)
        if "policy" not in self._saved:
            raise self._refusal("it holds no policy")
        if not all(isinstance(each, BuiltInModule) for each in policies_in(self._saved["policy"])):
            raise self._refusal(
                "its policy is not a built-in network, or has code of its own; in a launcher, "
                "give the result of load_policy to an algorithm"
            )
        self.env = self._saved.get("env")  # the recipe that the networks were trained on, if any
        self.loaded: list[str] = []
        self.left_new: dict[str, str] = {}  # the reason for each network that did not fit

    def _refusal(self, cause: str) -> InputError:
        return InputError(" ".join(f"cannot start from {self.path}: {cause}".split()))

    def shaped_variant(
        self, variant: Settings, networks: dict[str, Network], given: Settings
    ) -> Settings:
        """Give the variant the saved networks' shapes, wherever the settings `given` name none.

        `networks` are those that the variant makes as it is.
        """
        saved, new = (policies_in(each["policy"])[0] for each in (self._saved, networks))
        self._check_spaces(saved, new)
        algorithm, (_, layers) = ALGORITHMS[variant["algo"]], setting_for(saved)
        if type(saved).__name__ not in algorithm.policies.get(layers, {}).values():
            raise self._refusal(
                f"its policy is a {type(saved).__name__}, and {variant['algo']} trains a "
                f"{type(new).__name__}"
            )
        if "policy" in given and (cause := _other_class(saved, new)):
            raise self._refusal(f"its policy does not fit: {cause}")
        shaped, arguments = dict(variant), _arguments_of(saved)
        shaped["policy"] = layers
        if isinstance(self._saved["policy"], AgentPolicies):
            shaped["per_agent"] = given.get("per_agent", True)
        for name in sorted({*algorithm.switches} - {"per_agent"}):
            shaped[name] = given.get(name, arguments.pop(name, False))
        shaped["policy_args"] = _worth_stating(
            arguments, saved, new, variant.get("policy_args", {})
        )
        shaped["policy_args"] |= given.get("policy_args", {})
        for name, network in networks.items():
            is_alike = _kind_of(self._saved.get(name)) == _kind_of(network)
            if name != "policy" and is_alike and isinstance(network, BuiltInModule):
                key = f"{name}_args"
                fitting = {k: v for k, v in variant.get(key, {}).items() if k in _OF_FITTING}
                old = self._saved[name]
                stated = _worth_stating(_arguments_of(old), old, network, variant.get(key, {}))
                if entries := stated | fitting | given.get(key, {}):
                    shaped[key] = entries
        return shaped

    def _check_spaces(self, saved: Network, new: Network) -> None:
        """Refuse a policy for other spaces. Only the bounds of observations may differ."""
        actions = raw_actions_of(saved)
        actions = saved.action_space if actions is None else actions
        if not have_same_layout(saved.observation_space, new.observation_space):
            name, before, now = "observation_space", saved.observation_space, new.observation_space
        elif actions != new.action_space:
            name, before, now = "action_space", actions, new.action_space
        else:
            return
        wrappers = self.env.origin.wrappers if isinstance(self.env, EnvRecipe) else ()
        hint = f" (its env had the wrappers {', '.join(wrappers)})" * bool(wrappers)
        raise self._refusal(f"its policy has the {name} {before}, but the env's is {now}{hint}")

    def load_into(self, name: str, network: Network) -> None:
        """Load a network's saved weights. A policy must fit; any other may be left new."""
        saved: Network = self._saved.get(name)
        if cause := _misfit(saved, network):
            if name == "policy":
                raise self._refusal(f"its policy does not fit: {cause}")
            self.left_new[name] = cause
            return
        if isinstance(network, nn.Module):
            network.load_state_dict(saved.state_dict())
        elif isinstance(network, LinearFeatureBaseline):
            network.coefficients = saved.coefficients
        note_learned(network, learned_with(saved))
        self.loaded.append(name)

    def load_twins_and_targets(self, algorithm: Any, listed: Algorithm) -> None:
        """Load the networks that an algorithm makes for itself from the policy and the Q function.

        Every critic gets saved weights: the targets take the lowest of the critics' values, so one
        new critic would undo what the others have learnt. A target network without a saved one
        stays a copy of the network that it follows.
        """
        if "qf" in self.loaded:
            critics = self._saved.get("critics", ())
            targets = self._saved.get("target_critics", critics)
            pairs = [(algorithm.critics, critics)]
            pairs += [(algorithm.target_critics, targets)] if algorithm.has_target_critics else []
            for new, saved in pairs:
                for critic, source in zip(new, cycle(saved)):
                    critic.load_state_dict(source.state_dict())
            if "vf" in self._saved and hasattr(algorithm, "vf"):
                algorithm.vf.load_state_dict(self._saved["vf"].state_dict())
        if listed.has_target_policy and "target_policy" in self._saved:
            self.load_into("target_policy", algorithm.target_policy)

    def log_outcome(self, source: str) -> None:
        names = ", ".join(self.loaded)
        logger.log(f"Loaded from iteration {self._saved['itr']} of {source}: {names}")
        for name, cause in self.left_new.items():
            logger.log(f"The {name} starts afresh, because {cause}")


def _kind_of(network: Network) -> tuple[object, ...]:
    """Its class, and those of its arguments that suit a Q function to another algorithm."""
    return type(network), _arguments_of(network).keys() & {"n_quantiles", "batch_renorm"}


def _other_class(saved: Network, new: Network) -> str | None:
    """Say how the classes differ, unless one setting gives both, as "mlp" does."""
    if setting_for(saved) == setting_for(new):
        return None
    return f"the saved one is a {type(saved).__name__}, and this run's a {type(new).__name__}"


def _arguments_of(network: Network) -> Settings:
    """The arguments that build a network with the same outputs, without `normalize`."""
    if not isinstance(network, BuiltInModule):
        return {}
    arguments = {k: v for k, v in summarize(network).items() if k not in ("class", *_OF_FITTING)}
    if "init_std" in arguments and network.env_spec.raw_action_space is not None:
        arguments["normalize_actions"] = True
    return arguments


def _worth_stating(arguments: Settings, saved: Network, new: Network, stated: Settings) -> Settings:
    """The saved network's arguments, without those that the new one has by default anyway. In a
    variant, they would pass for differences from a run that began afresh."""
    defaults = {} if _other_class(saved, new) else _arguments_of(new)
    return {k: v for k, v in arguments.items() if k in stated or defaults.get(k) != v}


def _input_layout(spec: EnvSpec, convolves: bool) -> list[object]:
    """What a network makes of each entry of the observation, as far as its weights depend on it."""
    entries = spec.observation_entries()
    if not convolves:
        return [entry.kind == "mask" for entry in entries]
    return [(entry.kind, entry.layout) for entry in for_convolutions(entries)]


def _misfit(saved: Network, new: Network) -> str | None:
    """Say why the saved weights would mean something else in the new network, if they would."""
    if saved is None:
        return "the snapshot holds none"
    if cause := _other_class(saved, new):
        return cause
    if isinstance(new, AgentPolicies):
        before, now = saved.by_agent, new.by_agent
        if list(before) != list(now):
            return f"the saved agents are {list(before)}, and the env's {list(now)}"
        return next(filter(None, map(_misfit, before.values(), now.values())), None)
    if isinstance(new, BuiltInModule):
        convolves = setting_for(new)[1] == "conv"
        if _input_layout(saved.env_spec, convolves) != _input_layout(new.env_spec, convolves):
            return (
                "it reads or scales the observation's images or masks in another way than this "
                f"run would (it had read_as={saved.env_spec.read_as!r})"
            )
    before, now = _arguments_of(saved), _arguments_of(new)
    if isinstance(new, nn.Module):
        before |= {key: tuple(tensor.shape) for key, tensor in saved.state_dict().items()}
        now |= {key: tuple(tensor.shape) for key, tensor in new.state_dict().items()}
    for key in {**before, **now}:
        if key not in _MAY_DIFFER and before.get(key) != now.get(key):
            return f"the saved {key} is {before.get(key)}, and this run's {now.get(key)}"
    return None


# A run keeps a copy of the snapshot that it began from, as the original may be trained further.


def source_for(init_from: Path, run_dir: Path | None) -> Path:
    """The snapshot that a run starts from: its own copy, if an earlier attempt made one."""
    return run_dir / INITIAL if run_dir and (run_dir / INITIAL).exists() else init_from


def keep_source(init_from: Path, run: RunDirectory) -> Path:
    if not (run.resumed and (run.path / INITIAL).exists()):
        if isinstance(run, FollowedDirectory):
            return init_from
        replace_file(run.path / INITIAL, snapshot_file(init_from).read_bytes())
    return run.path / INITIAL


def source_to_repeat(init_from: Path, run_dir: Path) -> str:
    """The snapshot that a repeat starts from: the original if unchanged, else the run's copy."""
    source = source_for(init_from, run_dir)
    with suppress(OSError):
        if filecmp.cmp(snapshot_file(init_from), source, shallow=False):
            return str(init_from)
    return str(source)
