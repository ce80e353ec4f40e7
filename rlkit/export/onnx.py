"""A policy as an ONNX file."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import Space

from rlkit.checks import InputError, import_extra
from rlkit.envs.makers import env_for
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import check_fit
from rlkit.export.deployed import Deployed
from rlkit.export.learned_scale import learned_scale
from rlkit.networks.modules import copy_network
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.run.files import StrPath, check_output, write_output
from rlkit.types import Policy

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18


def export_onnx(policy: Policy, output: StrPath, env: Any = None) -> Path:
    """Write the policy without its noise: a batch of raw observations in, actions out.

    The file holds the observation statistics, any mask and the action bounds. If the policy was
    trained on `normalize(env)`, pass that as `env`, and the actions are in the env's own units.
    If it was trained with wrappers that learn, pass `env` too: the file then holds the statistics
    of `NormalizeObservation`, and is refused if any other such wrapper changes the observations.
    Entries of the observation that the policy does not need are not among the inputs.
    A recurrent policy also takes `state`, zeros at an episode's start, and gives `next_state`.
    """
    actions, recipe = None, None
    if env is not None and isinstance(policy, StochasticPolicy):
        recipe = env_for(policy, env)
        spec = policy.env_spec if recipe.own_specs else recipe.spec  # one of unlike agents'
        check_fit("policy", policy.env_spec, spec)
        actions = spec.raw_action_space
        own_units = (task.spec.raw_action_space is not None for task in recipe.tasks.values())
        if actions is None and any(own_units):
            raise InputError(
                "the tasks' actions have different units, so export a file for each task: "
                "export_onnx(policy, file, make_env(env, task=NAME))"
            )
    return write_onnx(policy, output, actions, recipe)


def write_onnx(
    policy: Policy, output: StrPath, actions: Space | None, env: EnvRecipe | None = None
) -> Path:
    """Write the policy's file. `actions` is the env's own space, unless that is the policy's."""
    file = check_output(output, [".onnx"])
    if not isinstance(policy, StochasticPolicy):
        raise InputError(
            f"only a StochasticPolicy can be exported, not a {type(policy).__name__}; "
            "load_policy opens a run's, and each agent's policy is exported by itself"
        )
    import_extra("onnxscript")
    scale = learned_scale(policy, env)
    policy.prepare_layers()
    policy = copy_network(policy).cpu().float()
    actions = policy.action_space if actions is None else actions
    write_output(file, _traced(Deployed(policy, actions, scale).eval()).SerializeToString())
    return file


def _traced(module: Deployed) -> "ModelProto":
    example = module.example(3)  # torch takes a size of 1 as fixed
    batch = torch.export.Dim("batch")
    try:
        with _tracing():
            program: Any = torch.onnx.export(
                module,
                example,
                input_names=module.input_names,
                output_names=module.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        model = program.model_proto
        fixed = any(entry.type.tensor_type.shape.dim[0].dim_value for entry in model.graph.input)
        cause = "it fixes the size of the batch" if fixed else ""
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
    if cause:
        raise InputError(
            f"{type(module.policy).__name__} cannot be exported: {cause}. Its forward must use "
            "torch alone, no `if` on a tensor's values, and obs.shape[0] in place of len(obs)"
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


@contextmanager
def _tracing() -> Iterator[None]:
    """Silence the exporter, and turn off the distributions' checks, which branch on numbers."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args  # noqa: SLF001  (torch has a setter, but no getter)
    disabled = logging.root.manager.disable
    distribution.set_default_validate_args(False)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
        distribution.set_default_validate_args(validates)
