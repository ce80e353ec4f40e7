"""The step loop for envs of tensors that reset their own rows."""

from rlkit.envs.copies.held import HeldEnvs
from rlkit.samplers.loop import StepLoop


def loop_for(envs: HeldEnvs) -> StepLoop:
    return StepLoop(envs)
