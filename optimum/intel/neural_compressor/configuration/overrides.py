"""Reading `overrides` and `modules_to_not_convert`."""

import re
from collections.abc import Mapping
from typing import Any

from ..weight import WHOLE_ROW, Scheme
from .names import suggestion
from .values import as_pairs, as_whole, read_bits_or_float, read_flag
from .weight_spec import FLOAT_BITS, REGEX_PREFIX, Override

SETTINGS = ("bits", "group_size", "sym")


def read_skipped(patterns: Any) -> tuple[str, ...]:
    if patterns is None:
        return ()
    if not isinstance(patterns, list | tuple):
        raise ValueError(f"modules_to_not_convert={patterns!r} must be a list of module names or patterns.")
    return tuple(_read_pattern("modules_to_not_convert", pattern) for pattern in patterns)


def read_overrides(overrides: Any) -> tuple[Override, ...]:
    """From {pattern: bits or settings}, or from the list of pairs that `write_overrides` gives."""
    if (pairs := as_pairs(overrides)) is None:
        raise ValueError(f"overrides={overrides!r} must map names or patterns to bits, as in {{'down_proj': 8}}.")
    return tuple(_read_override(*pair) for pair in pairs)


def write_overrides(overrides: tuple[Override, ...]) -> list[list[Any]] | None:
    """As pairs: the order decides which one wins, and config.json sorts the keys of a dict."""
    pairs = []
    for override in overrides:
        settings = zip(SETTINGS, (override.bits, override.group_size, override.symmetric), strict=True)
        optional = {} if override.required else {"required": False}
        pairs.append([override.pattern, {name: value for name, value in settings if value is not None} | optional])
    return pairs or None


def _read_override(pattern: Any, settings: Any) -> Override:
    pattern = _read_pattern("overrides", pattern)
    settings = settings if isinstance(settings, Mapping) else {"bits": settings}
    bits, group_size, sym = as_whole(settings.get("bits")), as_whole(settings.get("group_size")), settings.get("sym")
    try:
        if unknown := [name for name in settings if name not in (*SETTINGS, "required")]:
            raise ValueError(f"{unknown[0]!r} is unknown: {suggestion(unknown[0], SETTINGS)}")
        if bits is None and group_size is None and sym is None:
            raise ValueError(f"it changes nothing: give one of {', '.join(SETTINGS)}.")
        if bits is not None and read_bits_or_float("bits", bits) == FLOAT_BITS and (group_size, sym) != (None, None):
            raise ValueError("group_size and sym would have no effect on a layer that stays float.")
        Scheme(8, WHOLE_ROW if group_size is None else group_size, True)  # It checks the group size.
        symmetric = None if sym is None else read_flag("sym", sym)
        return Override(pattern, bits, group_size, symmetric, read_flag("required", settings.get("required", True)))
    except ValueError as error:
        raise ValueError(f"overrides[{pattern!r}]: {error}") from None


def _read_pattern(argument: str, pattern: Any) -> str:
    if not isinstance(pattern, str) or not pattern.removeprefix(REGEX_PREFIX):
        raise ValueError(f"{argument} holds {pattern!r}, which is no module name or pattern.")
    if pattern.startswith(REGEX_PREFIX):
        try:
            re.compile(pattern.removeprefix(REGEX_PREFIX))
        except re.error as error:
            raise ValueError(f"{argument} holds {pattern!r}, which is no regular expression: {error}.") from None
    return pattern
