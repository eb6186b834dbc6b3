"""Reading `op_type_dict` and `op_name_dict`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from torch import nn

from .names import suggestion
from .values import as_pairs, as_whole

TYPES, NAMES = "op_type_dict", "op_name_dict"
OBSERVERS = ("minmax", "kl", "percentile")
# The values that some approach takes. None: any whole number.
CHOICES: dict[str, dict[str, tuple[str, ...] | None]] = {
    "weight": {
        "dtype": ("int8", "uint8", "int", "int4", "fp32"),
        "scheme": ("sym", "asym"),
        "granularity": ("per_channel", "per_tensor"),
        "algorithm": ("minmax", "rtn", "awq", "gptq", "teq", "autoround"),
        "bits": None,
        "group_size": None,
    },
    "activation": {
        "dtype": ("uint8", "int8", "fp32"),
        "scheme": ("sym", "asym"),
        "granularity": ("per_tensor",),
        "algorithm": (*OBSERVERS, "placeholder"),
    },
}


@dataclass(frozen=True)
class Settings:
    """For weights, or for activations. None is what was not given."""

    dtype: str | None = None
    scheme: str | None = None
    granularity: str | None = None
    algorithm: str | None = None
    bits: int | None = None
    group_size: int | None = None

    def given(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}


@dataclass(frozen=True)
class LayerSettings:
    weight: Settings = Settings()
    activation: Settings = Settings()

    @property
    def stays_float(self) -> bool:
        return self.weight.dtype == "fp32" or (self.activation.dtype == "fp32" and not self.weight.given())

    def updated(self, later: "LayerSettings") -> "LayerSettings":
        if self.stays_float or later.stays_float:
            return later
        return LayerSettings(
            replace(self.weight, **later.weight.given()), replace(self.activation, **later.activation.given())
        )


@dataclass(frozen=True)
class OpRule:
    argument: str  # TYPES or NAMES
    pattern: str  # A regular expression for a whole class name, or a whole module name.
    settings: LayerSettings

    def __str__(self) -> str:
        return f"{self.argument}[{self.pattern!r}]"

    def matches(self, name: str, module: nn.Module) -> bool:
        names = [name] if self.argument == NAMES else [kind.__name__ for kind in type(module).__mro__[:-2]]
        return any(re.fullmatch(self.pattern, each) for each in names)


def read_rules(op_type_dict: Any, op_name_dict: Any) -> tuple[OpRule, ...]:
    """Later rules win, so names come before types. Each argument is a dict, or the pairs that `write_rules` gives."""
    rules = []
    for argument, given in ((TYPES, op_type_dict), (NAMES, op_name_dict)):
        if (pairs := as_pairs(given)) is None:
            raise ValueError(
                f"{argument}={given!r} must be a dict such as {{'.*': {{'weight': {{'dtype': 'fp32'}}}}}}."
            )
        rules += [_read_rule(argument, *pair) for pair in pairs]
    return tuple(rules)


def write_rules(rules: Iterable[OpRule], argument: str) -> list[list[Any]] | None:
    """As pairs: the order decides which one wins, and config.json sorts the keys of a dict."""
    return [
        [rule.pattern, {part: given for part in CHOICES if (given := getattr(rule.settings, part).given())}]
        for rule in rules
        if rule.argument == argument
    ] or None


def check_int8(rules: Iterable[OpRule]) -> None:
    """Raises for what only weight-only quantization takes."""
    for rule in rules:
        weight = rule.settings.weight
        for name, allowed in {"bits": (8,), "group_size": (-1,), "algorithm": ("minmax", "rtn")}.items():
            if (value := getattr(weight, name)) not in (None, *allowed):
                raise ValueError(f"{rule}: the weight's {name}={value!r} needs approach='weight_only'.")
        if weight.dtype == "int4":
            raise ValueError(f"{rule}: the weight's dtype='int4' needs approach='weight_only'.")


Key = TypeVar("Key")


def matched(rules: Iterable[OpRule], model: nn.Module, layers: Mapping[Key, Iterable[str]]) -> dict[Key, LayerSettings]:
    """The settings of each layer, given its module names (a tied layer has several).

    A rule that reaches no layer is an error, unless it keeps float a type, or a module that is float anyway.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    settings = dict.fromkeys(layers, LayerSettings())
    for rule in rules:
        matched = [layer for layer, names in layers.items() if any(rule.matches(name, modules[name]) for name in names)]
        for layer in matched:
            settings[layer] = settings[layer].updated(rule.settings)
        if matched or (rule.settings.stays_float and rule.argument == TYPES):
            continue
        others = [name for name, module in modules.items() if rule.matches(name, module)]
        inside = [
            name for names in layers.values() for name in names if name.startswith(tuple(f"{o}." for o in others))
        ]
        if inside and rule.argument == NAMES:
            raise ValueError(f"{rule} names a module that holds layers, such as {inside[0]}: add '.*' to reach them.")
        if not (others and rule.settings.stays_float):
            example = next((name for names in layers.values() for name in names), "")
            example = example if rule.argument == NAMES else "Linear"
            raise ValueError(f"{rule} matches no layer that can be quantized. It must match all of, say, {example!r}.")
    return settings


def _read_rule(argument: str, pattern: Any, parts: Any) -> OpRule:
    try:
        if not isinstance(pattern, str):
            raise ValueError("the key must be a name or a regular expression.")
        re.compile(pattern)
        if not isinstance(parts, Mapping) or not parts.keys() <= CHOICES.keys():
            raise ValueError(f"{parts!r} must be a dict with the keys 'weight' and 'activation', or one of them.")
        settings = LayerSettings(**{part: _read_settings(part, values) for part, values in parts.items()})
        if settings == LayerSettings():
            raise ValueError("it changes nothing.")
    except (ValueError, re.error) as error:
        raise ValueError(f"{argument}[{pattern!r}]: {error}") from None
    return OpRule(argument, pattern, settings)


def _read_settings(part: str, values: Any) -> Settings:
    if not isinstance(values, Mapping):
        raise ValueError(f"{part}={values!r} must be a dict, such as {{'dtype': 'fp32'}}.")
    read = {}
    for name, value in values.items():
        if name not in CHOICES[part]:
            raise ValueError(f"the {part} has no setting {name!r}: {suggestion(name, CHOICES[part])}")
        # A list holds what the user would allow, so the first that we have will do.
        allowed, choices = value if isinstance(value, list | tuple) else [value], CHOICES[part][name]
        usable: list[Any]
        if choices:
            usable = [str(each).lower() for each in allowed if str(each).lower() in choices]
        else:
            usable = [each for each in map(as_whole, allowed) if type(each) is int]
        if not usable:
            cure = ", ".join(choices or ["a whole number"])
            raise ValueError(f"the {part}'s {name}={value!r} is not supported: use {cure}.")
        read[name] = usable[0]
    return Settings(**read)
