"""Give each option of a command three sources: its flag, the environment, and a TOML file."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import click

from amqp_server.management.cli.empty_values import IS_EMPTY, NonEmptyPath, refuse_empty

ENV_PREFIX = "AMQP_SERVER"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


class ByteSize(click.ParamType[int]):
    name = "size"

    def __init__(self, low: int = 0, high: int = 1 << 60) -> None:
        self._range = click.IntRange(low, high)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]i?|)b?", str(value).strip().lower())
        if match is None:
            self.fail(f"{value!r} is not a size such as 4096, 500MB or 1.5GiB", param, ctx)
        return self._range.convert(int(float(match[1]) * _UNITS[match[2]]), param, ctx)


class ConfigError(click.ClickException):
    exit_code = 2


def _options(ctx: click.Context) -> dict[str, click.Parameter]:
    return {param.name: param for param in ctx.command.params if param.name and param.expose_value}


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _convert(ctx: click.Context, option: click.Parameter, path: Path, key: str, value: Any) -> Any:
    if isinstance(value, dict | list):
        raise ConfigError(f"{path}: '{key}' takes a single value")
    if value == "":
        raise ConfigError(f"{path}: invalid value for '{key}': {IS_EMPTY}")
    if isinstance(option.type, click.Path):
        value = path.parent / Path(str(value)).expanduser()
    try:
        return option.type.convert(str(value), option, ctx)
    except (click.BadParameter, ValueError) as error:  # or a path that this system can't encode
        raise ConfigError(f"{path}: invalid value for '{key}': {error}") from None


def _load_file(ctx: click.Context, path: Path) -> None:
    options = _options(ctx)
    defaults: dict[str, Any] = {}
    for key, value in _read(path).items():
        name = key.replace("-", "_")
        if name not in options and isinstance(value, dict):
            raise ConfigError(f"{path}: unknown section [{key}]; settings go at the top level")
        if name not in options:
            (nearest,) = difflib.get_close_matches(name.lower(), options, n=1, cutoff=0)
            raise ConfigError(f"{path}: unknown key {key!r}; did you mean '{nearest}'?")
        if name in defaults:
            raise ConfigError(f"{path}: '{name}' is set twice")
        defaults[name] = _convert(ctx, options[name], path, key, value)
    ctx.default_map = defaults


def _check_environment(ctx: click.Context) -> None:
    """Refuse a variable that looks like a misspelt option.

    Others with our prefix are ignored, because other tools set such variables too.
    """
    known = [*(name.upper() for name in _options(ctx)), "CONFIG"]
    for variable in os.environ:
        name = variable.removeprefix(ENV_PREFIX + "_")
        if name != variable and name not in known:
            for nearest in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.75):
                raise ConfigError(
                    f"unknown variable {variable}; did you mean {ENV_PREFIX}_{nearest}?"
                )


def _on_config(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    refuse_empty(ctx, param, path)
    _check_environment(ctx)
    if path is not None:
        _load_file(ctx, path)


config_option = click.option(
    "--config",
    type=NonEmptyPath(),
    is_eager=True,
    expose_value=False,
    callback=_on_config,
    help="A TOML file of these options, such as: port = 5673",
)
