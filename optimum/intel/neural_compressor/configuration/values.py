"""Reading one argument's value, or refusing it by name."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral
from typing import Any

import torch

from ..weight import BITS
from .weight_spec import FLOAT_BITS, Method

FLOAT_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BYTES_IN = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in {"b": 1000, "ib": 1024}.items()
}


def is_number(value: Any) -> bool:
    """Also NumPy's integers and float64."""
    return isinstance(value, int | float | Integral) and not isinstance(value, bool) and math.isfinite(value)


def as_whole(value: Any) -> Any:
    """An `int` for a whole number of any type, and anything else as it is.

    Scripts compute steps from `num_train_epochs`, which is a float: 1.1 * 100 is 110.00000000000001.
    """
    return round(value) if is_number(value) and math.isclose(value, round(value), rel_tol=1e-12) else value


def read_method(value: Any) -> Method:
    spelling = str(getattr(value, "value", value)).lower()
    if spelling == "inc":  # The name under which Transformers knows this package.
        return Method.RTN
    try:
        return Method(spelling)
    except ValueError:
        raise ValueError(f"quant_method={value!r} is not supported: use one of {', '.join(Method)}.") from None


def read_dtype_name(argument: str, value: str | torch.dtype, *others: str) -> str:
    name = str(value).lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
    if name not in (choices := [*others, *FLOAT_NAMES]):
        raise ValueError(f"{argument}={value!r} is not supported: use one of {', '.join(choices)}.")
    return name


def read_size(argument: str, value: Any) -> int | None:
    """In bytes."""
    if value is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", str(value).strip().lower())
    if found and found[2] in BYTES_IN:
        size = Decimal(found[1]) * BYTES_IN[found[2]]
        if size >= 1 and (found[2] or size == int(size)):
            return int(size)
    raise ValueError(f"{argument}={value!r} must be a number of bytes, or a size such as 89MB, 1.2GB or 90MiB.")


def read_bits_or_float(argument: str, value: Any) -> int:
    if type(value := as_whole(value)) is not int or value not in (*BITS, FLOAT_BITS):
        choices = ", ".join(map(str, BITS))
        raise ValueError(f"{argument}={value!r} is not supported: use {choices}, or {FLOAT_BITS} for float.")
    return value


def read_flag(argument: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise ValueError(f"{argument}={value!r} must be True or False.")
    return bool(value)


def read_choice(argument: str, value: Any, choices: Iterable[Any]) -> Any:
    if value not in (choices := list(choices)):
        raise ValueError(f"{argument}={value!r} is not supported: use {' or '.join(map(repr, choices))}.")
    return value


def as_pairs(value: Any) -> list[Any] | None:
    """Of a dict, of a list of pairs as config.json keeps one in order, or of None. None for anything else."""
    pairs = list(value.items()) if isinstance(value, Mapping) else [] if value is None else value
    is_list = isinstance(pairs, list | tuple)
    return list(pairs) if is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs) else None


def read_count(argument: str, value: Any, least: int = 1) -> int:
    if type(value := as_whole(value)) is not int or value < least:
        raise ValueError(f"{argument}={value!r} must be a whole number of at least {least}.")
    return value


def read_share(argument: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"{argument}={value!r} must be from 0 to 1.")
    return float(value)


def read_rate(argument: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise ValueError(f"{argument}={value!r} must be a number above 0.")
    return float(value)
