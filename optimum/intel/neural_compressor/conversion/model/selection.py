"""Which layers are quantized, and with which scheme, as far as the user has said."""

from dataclasses import replace

from ...configuration.recipe import FLOAT_BITS, Recipe, matches
from ...weight import Scheme
from .targets import Site


def mark_excluded(sites: list[Site], recipe: Recipe) -> None:
    """Raises if a pattern matches nothing."""
    for override in recipe.overrides:
        matched = [site for site in sites if _matches(override.pattern, site)]
        if override.required and not matched:
            raise ValueError(f"overrides names {override.pattern!r}, but the model has no such layer.")
        if override.required and override.bits != FLOAT_BITS and all(site.why_float for site in matched):
            raise ValueError(f"overrides names {override.pattern!r}, which stays float: {matched[0].why_float}.")
    for site in sites:
        bits = overridden(site, recipe).get("bits")
        if bits == FLOAT_BITS:
            site.why_float = "overrides gives it 16 bits"
        elif bits is None and site.is_embedding and recipe.embedding_scheme is None:
            site.why_float = "quant_lm_head=False or embedding_bits=16"
    for pattern in recipe.skipped_modules:
        if not (matched := [site for site in sites if _matches(pattern, site)]):
            raise ValueError(f"modules_to_not_convert names {pattern!r}, but the model has no such layer.")
        for site in matched:
            site.why_float = "it is in modules_to_not_convert"


def wanted_scheme(site: Site, recipe: Recipe) -> Scheme:
    """Its group size may not yet divide the inputs."""
    scheme = recipe.embedding_scheme if site.is_embedding and recipe.embedding_scheme else recipe.scheme
    changes = overridden(site, recipe)
    if changes.get("bits", 8) < 8:  # Embeddings are symmetric by default only at 8 bits.
        scheme = replace(scheme, symmetric=recipe.scheme.symmetric)
    return replace(scheme, **changes)  # type: ignore[arg-type]


def overridden(site: Site, recipe: Recipe) -> dict[str, int]:
    """The fields of its scheme that overrides fix."""
    changes: dict[str, int] = {}
    for override in recipe.overrides:
        if _matches(override.pattern, site):
            given = {name: getattr(override, name) for name in ("bits", "group_size", "symmetric")}
            changes |= {name: value for name, value in given.items() if value is not None}
    return changes


def _matches(pattern: str, site: Site) -> bool:
    return any(matches(pattern, name) or matches(pattern, name.removesuffix(".weight")) for name in site.names)
