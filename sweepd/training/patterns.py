"""Picks parameters by name."""

from fnmatch import fnmatchcase

from torch import nn

from sweepd.errors import InputError
from sweepd.text import did_you_mean, shortened


def parameters_matching(model: nn.Module, pattern: object, argument: str) -> list[nn.Parameter]:
    """`pattern` is a glob that matches the name of a parameter, or of a module that holds it."""
    if not isinstance(pattern, str):
        raise InputError(f'`{argument}` takes patterns of names, such as "encoder.*", not {pattern!r:.60}.')
    named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
    if found := [each for name, each in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    names = [name for name, _ in named]
    hint = did_you_mean(pattern, {*names, *(name.rpartition(".")[0] for name in names)})
    raise InputError(
        f"`{argument}` has `{pattern}`, which matches no parameter{hint} They are {shortened(', '.join(names), 200)}"
    )


def plain_name(name: str) -> str:
    """As it would be if the model had not been compiled."""
    return name.replace("_orig_mod.", "")


def layer_name(parameter_name: str) -> str:
    return plain_name(parameter_name).rpartition(".")[0] or plain_name(parameter_name)
