"""auto-round's own format: its config, over the tensors of GPTQ or AWQ."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .awq import with_awq_tensors
from .gptq import with_gptq_tensors
from .layer import Format, require

PACKINGS: dict[str, Callable[[str, Mapping[str, Any]], Format]] = {
    "auto_round": partial(with_gptq_tensors, is_exact=True),
    "auto_round:gptqmodel": partial(with_gptq_tensors, is_exact=True),
    "auto_round:auto_gptq": with_gptq_tensors,
    "auto_round:gptq": with_gptq_tensors,
    "auto_round:auto_awq": with_awq_tensors,
    "auto_round:awq": with_awq_tensors,
}


def auto_round_format(settings: Mapping[str, Any]) -> Format:
    return PACKINGS[require(settings, "packing_format", *PACKINGS)]("auto-round", settings)
