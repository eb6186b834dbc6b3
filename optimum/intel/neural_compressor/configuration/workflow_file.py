"""Reading a recipe, which is flat YAML 1.2, into values of known names and types."""

import contextlib
import difflib
import math
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import yaml
from yamlcore import CoreLoader

from ..encoding import open_text

KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}
# ITREX's recipes are YAML 1.1. These count only for a key that takes true or false.
SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Value(NamedTuple):
    parsed: Any
    written: Any  # The same with every scalar as text: the folder 007 is not the folder 7.


def read_keys(path: str, settings: Iterable[str], types: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are KEY=VALUE, and win over the file. A key without a value counts as not given."""
    values = _read_file(path) | dict(map(_read_setting, settings))
    for key in values:
        if key not in types:
            (nearest,) = difflib.get_close_matches(str(key).lower(), types, n=1, cutoff=0)
            raise ValueError(f"A recipe has no key {key!r}: the nearest is {nearest!r}.")
    return {key: _typed(key, value, types[key]) for key, value in values.items() if value.parsed is not None}


def _read_file(path: str) -> dict[Any, Value]:
    try:
        with open_text(Path(path).expanduser()) as file:
            content = file.read()
    except OSError as error:
        raise type(error)(f"Can't read the recipe {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ValueError(f"Can't read the recipe {path}: {error}") from error
    parsed, written = _load(content, path)
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} must hold lines of `key: value`.")
    return {key: Value(value, written.get(key)) for key, value in parsed.items()}


def _read_setting(setting: str) -> tuple[str, Value]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"{setting!r} is not KEY=VALUE, such as num_train_epochs=1.")
    # In `output_dir=run #2` there is no comment, and in `run_name=try: 2` no mapping.
    is_yaml = text.lstrip().startswith(tuple("[{'\"")) or not set(text) & set("#:!&*@%`|>,?")
    return key, _load(text, setting) if is_yaml else Value(text, text)


def _load(content: str, source: str) -> Value:
    try:  # Neither loader builds Python objects.
        return Value(yaml.load(content, CoreLoader), yaml.load(content, yaml.BaseLoader))  # nosec B506
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line  # type: ignore[union-attr]
        text = "".join(content.splitlines()[line : line + 1]).strip()
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{source} is not YAML: {cause} in line {line + 1} ({text:.60}).") from error
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise ValueError(f"{source} is not YAML: {error}") from error


def _typed(key: str, value: Value, annotation: Any) -> Any:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    options = [str if isinstance(each, type) and issubclass(each, Enum) else each for each in options]
    kinds = {kind: get_args(each) for each in options if (kind := get_origin(each) or each) in KINDS}
    if not kinds:
        raise ValueError(f"{key} is not supported in a recipe, since it takes a Python object.")
    parsed, written = value
    if isinstance(parsed, str) and bool in kinds:
        parsed = SWITCHES.get(parsed.lower(), parsed)
    if isinstance(parsed, str) and str not in kinds:
        with contextlib.suppress(ValueError):  # Such as 10_000.
            parsed = float(parsed)
    if type(parsed) is float and int in kinds and parsed.is_integer():
        return int(parsed)
    if list in kinds and (isinstance(parsed, list) or (len(kinds) == 1 and isinstance(written, str))):
        items = map(Value, parsed, written) if isinstance(parsed, list) else [value]
        return [_typed(key, item, *kinds[list]) if kinds[list] else item.parsed for item in items]
    if type(parsed) in kinds or (type(parsed) is int and float in kinds):
        if type(parsed) is not float or math.isfinite(parsed):
            return parsed
    elif str in kinds and isinstance(written, str):
        return written
    raise ValueError(f"{key}: {value.parsed!r} must be {' or '.join(KINDS[kind] for kind in kinds)}.")
