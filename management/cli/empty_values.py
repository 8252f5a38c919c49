"""Refuse empty values, which mostly come from a shell variable that was never set.

Click reads an empty path as the current directory, and an empty environment variable as an absent
one. Either would quietly send a command to other data, or start a broker without its protections.
"""

import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

IS_EMPTY = "it is empty; give a value, or leave it out"


class NonEmptyPath(click.Path):
    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail(IS_EMPTY, param, ctx)
        return super().convert(value, param, ctx)


def refuse_empty(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    """An option's callback. It also refuses an empty variable, unless a flag overrides that."""
    if value == "":
        raise click.BadParameter(IS_EMPTY, ctx, param)
    name, variable = str(param.name), param.envvar
    if variable is None and ctx.auto_envvar_prefix:
        variable = f"{ctx.auto_envvar_prefix}_{name.upper()}"
    is_flag_given = ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    if isinstance(variable, str) and os.environ.get(variable) == "" and not is_flag_given:
        raise click.BadParameter(IS_EMPTY, ctx, param_hint=variable)
    return value
