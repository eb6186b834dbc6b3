"""Which layers are quantized, and with which scheme, as far as the user has said."""

from dataclasses import replace

from ...configuration.weight_spec import FLOAT_BITS, WeightSpec, matches
from ...weight import Scheme
from .targets import Target


def mark_excluded(targets: list[Target], spec: WeightSpec) -> None:
    """Raises if a pattern matches nothing."""
    for override in spec.overrides:
        matched = [target for target in targets if _matches(override.pattern, target)]
        if override.required and not matched:
            raise ValueError(f"overrides names {override.pattern!r}, but the model has no such layer.")
        if override.required and override.bits != FLOAT_BITS and all(target.why_float for target in matched):
            raise ValueError(f"overrides names {override.pattern!r}, which stays float: {matched[0].why_float}.")
    for target in targets:
        bits = overridden(target, spec).get("bits")
        if bits == FLOAT_BITS:
            target.why_float = "overrides gives it 16 bits"
        elif bits is None and target.is_embedding and spec.embedding_scheme is None:
            target.why_float = "quant_lm_head=False or embedding_bits=16"
    for pattern in spec.skipped_modules:
        if not (matched := [target for target in targets if _matches(pattern, target)]):
            raise ValueError(f"modules_to_not_convert names {pattern!r}, but the model has no such layer.")
        for target in matched:
            target.why_float = "it is in modules_to_not_convert"


def wanted_scheme(target: Target, spec: WeightSpec) -> Scheme:
    """Its group size may not yet divide the inputs."""
    scheme = spec.embedding_scheme if target.is_embedding and spec.embedding_scheme else spec.scheme
    changes = overridden(target, spec)
    if changes.get("bits", 8) < 8:  # Embeddings are symmetric by default only at 8 bits.
        scheme = replace(scheme, symmetric=spec.scheme.symmetric)
    return replace(scheme, **changes)  # type: ignore[arg-type]


def overridden(target: Target, spec: WeightSpec) -> dict[str, int]:
    """The fields of its scheme that overrides fix."""
    changes: dict[str, int] = {}
    for override in spec.overrides:
        if _matches(override.pattern, target):
            given = {name: getattr(override, name) for name in ("bits", "group_size", "symmetric")}
            changes |= {name: value for name, value in given.items() if value is not None}
    return changes


def _matches(pattern: str, target: Target) -> bool:
    return any(matches(pattern, name) or matches(pattern, name.removesuffix(".weight")) for name in target.names)
