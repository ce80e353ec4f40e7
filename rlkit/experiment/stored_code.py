"""Whether a run of `train` has code of the user's, or its variant.json says all about it."""

from typing import Any

from rlkit.checks import InputError
from rlkit.envs.registry import is_built_in
from rlkit.envs.wrappers import needs_trust
from rlkit.run.trust import map_text, mark_untrusted, refuse_untrusted


def has_own_code(variant: dict[str, Any]) -> bool:
    """Whether building from this variant needs a pickle, a user's module or a user's registration.

    The variant may come from a file that nobody trusts.
    """
    ids = [variant.get("env"), *filter(None, [variant.get("eval_env")])]
    wrappers = variant.get("wrapper", [])
    env_arguments = [variant.get("env_args"), variant.get("eval_env_args")]
    try:
        refuse_untrusted(map_text(mark_untrusted, env_arguments))
    except InputError:
        return True
    return not (
        _is_json(variant, list | tuple)
        and _is_json(env_arguments, list)  # an env may tell a tuple from a list
        and all(isinstance(name, str) and is_built_in(name) for name in ids)
        and isinstance(wrappers, list)
        and all(isinstance(text, str) and not needs_trust(text) for text in wrappers)
    )


def _is_json(value: Any, sequences: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(k, str) and _is_json(v, sequences) for k, v in value.items())
    if isinstance(value, sequences):
        return all(_is_json(item, sequences) for item in value)
    return isinstance(value, int | float | str | None)
