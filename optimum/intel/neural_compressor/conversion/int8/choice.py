"""The levels that each layer may take, by its kind and by what the user has said."""

import torch
from torch import nn

from ...configuration.int8_spec import DEFAULT_ALPHAS, Int8Spec
from ...configuration.op_rules import LayerSettings, matched
from ...weight import Rounding
from ..model.probe import is_causal
from ..model.targets import Target
from .input_group import InputGroup, Level

LADDER: list[Level] = [Rounding.STATIC, Rounding.TOKEN, Rounding.ONCE, None]
FEWEST_OUTPUTS = 16
# The `output_error` above which a layer moves up, if rounding in blocks would halve it. The first step is the cheaper.
TOLERANCES = {Rounding.STATIC: 2e-3, Rounding.TOKEN: 1e-2}


def layer_settings(model: nn.Module, targets: list[Target], spec: Int8Spec) -> dict[Target, LayerSettings]:
    return matched(spec.rules, model, {each: [name.rpartition(".")[0] for name in each.names] for each in targets})


def mark_float(model: nn.Module, settings: dict[Target, LayerSettings]) -> None:
    for target in settings:
        is_task_head = target.outputs < FEWEST_OUTPUTS and not (target.is_table or target.stacked or is_causal(model))
        if settings[target].stays_float:
            target.why_float = "op_type_dict or op_name_dict leaves it float"
        elif is_task_head and not (target.why_float or settings[target].weight.dtype):
            target.why_float = f"it has fewer than {FEWEST_OUTPUTS} outputs"


def make_group(target: Target, settings: LayerSettings, spec: Int8Spec, static: bool, causal: bool) -> InputGroup:
    activation = settings.activation
    ladder = LADDER[0 if static and activation.algorithm != "placeholder" else 1 :]
    # A causal model runs its blocks natively only if they all round ONCE, which is also the symmetric dynamic rounding.
    in_blocks = (causal and not spec.alphas and activation.scheme != "asym") or activation.scheme == "sym"
    if target.is_embedding or target.stacked or (in_blocks and ladder[0] == Rounding.TOKEN and not target.window):
        ladder = [Rounding.ONCE, None]
    if target.window:
        ladder = [level for level in ladder if level != Rounding.ONCE]
    if activation.dtype == "fp32" and not (target.is_table and not target.is_head):
        if target.window:
            raise ValueError(f"{target.name} is a convolution, which can't have int8 weights and fp32 activations.")
        ladder = [Rounding.NONE, None]
    scale_dtype = torch.float32 if ladder[0] == Rounding.STATIC or not causal else torch.float16
    group = InputGroup(target, settings, ladder, scale_dtype)
    if spec.alphas or (spec.alphas is None and (static or target.window)):
        group.alphas = spec.alphas or (None, *DEFAULT_ALPHAS)
    return group


def avoid_ruin(group: InputGroup) -> None:
    """Raises the level of a layer that was not calibrated, or whose inputs its rounding can't hold."""
    if group.level == Rounding.STATIC and not group.is_reached:
        group.raise_level("calibration never reached it")
    if not group.is_reached:
        return
    while (level := group.level) is not None and level.is_whole:
        if level == Rounding.TOKEN and (group.settings.activation.scheme == "asym" or group.targets[0].window):
            return
        error = group.fit(level).error
        if error < TOLERANCES[level] or error < 2 * group.fit(Rounding.ONCE).error:
            return
        group.raise_level("its inputs have outliers" + ", or an unsteady range" * (level == Rounding.STATIC))
