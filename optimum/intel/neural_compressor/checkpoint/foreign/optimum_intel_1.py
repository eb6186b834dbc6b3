"""The state dict of Neural Compressor 2's int8 models, in the names and weights that we use.

For a layer L, inside any number of wrappers called `module` and `sq_linear`:

    L._packed_params._packed_params       a linear layer's (weight, bias)
    L._packed_params._packed_weight       an embedding, whose zero points are fractions
    L_input_scale_0, _input_zero_point_0  a static layer's grid; below the traced module, dots became underscores
    L.input_scale                         SmoothQuant's multipliers
    L.quant.scale, .zero_point            SmoothQuant's grid; the weight is then float, but lies on an int8 grid
    L.scale, L.zero_point                 the grid of the outputs, which we don't round
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...algorithms.rtn import round_to_nearest
from ...weight import WHOLE_ROW, InputScales, QuantizedWeight, Scheme, is_finite
from ..pickles import RECIPE_KEY, UnsupportedFile, read_codes

SYMMETRIC, ASYMMETRIC = Scheme(8, WHOLE_ROW, True), Scheme(8, WHOLE_ROW, False)
WRAPPERS = re.compile(r"(\.module|\.sq_linear)+(?=\.|_input_)")
GRID_KEY = re.compile(r"(.+?)(?:_input_(scale|zero_point)_0|\.quant\.(scale|zero_point))")
BOOKKEEPING = re.compile(r"(\.(scale|zero_point|_packed_params\.dtype)|_(scale|zero_point)_\d+)$")
LINEAR, TABLE, MULTIPLIERS = "._packed_params._packed_params", "._packed_params._packed_weight", ".input_scale"


@dataclass
class OldWeights:
    """By parameter name."""

    approach: str | None  # None for a float model.
    floats: dict[str, torch.Tensor] = field(default_factory=dict)
    linears: dict[str, QuantizedWeight] = field(default_factory=dict)
    tables: dict[str, QuantizedWeight] = field(default_factory=dict)

    @property
    def is_static(self) -> bool:
        return "dynamic" not in str(self.approach)


def read_old_weights(state: dict[str, Any]) -> OldWeights:
    old = OldWeights(_approach(state.get(RECIPE_KEY)))
    if old.approach is None:
        old.floats = {key: value for key, value in state.items() if _is_plain(value)}
        return old
    # A wrapper repeats some of its layer's tensors, as they were before any training. The layer's own come last.
    state = {WRAPPERS.sub("", key): state[key] for key in sorted(state, key=len) if key != RECIPE_KEY}
    grids = {(_flat(found[1]), found[2] or found[3]): state[key] for key in state if (found := GRID_KEY.fullmatch(key))}
    for key, value in state.items():
        try:
            _read_entry(old, key, value)
        except UnsupportedFile:
            raise
        except ValueError as error:
            raise ValueError(f"{key} can't be read: {error}") from error
    for name in [*old.linears, *(key for key in old.floats if key.endswith(".weight"))]:
        layer = name.removesuffix(".weight")
        grid = [grids.get((_flat(layer), part)) for part in ("scale", "zero_point")]
        try:
            _add_input_scales(old, name, state.get(layer + MULTIPLIERS), *grid)
        except ValueError as error:
            raise ValueError(f"{layer} can't be read: {error}") from error
    return old


def _approach(recipe: Any) -> str | None:
    if recipe is None:
        return None
    if not isinstance(recipe, dict) or not isinstance(recipe.get("approach"), str):
        raise ValueError(f"its {RECIPE_KEY} names no approach")
    options = recipe.get("recipe_cfgs")
    if isinstance(options, dict) and options.get("layer_wise_quant") and options.get("smooth_quant"):
        raise UnsupportedFile("it was smoothed layer by layer, which stores the model in another way")
    return recipe["approach"]


def _read_entry(old: OldWeights, key: str, value: Any) -> None:
    if key.endswith(LINEAR):
        if not (isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], torch.Tensor)):
            raise ValueError("it is no pair of weight and bias")
        layer, (weight, bias) = key.removesuffix(LINEAR), value
        if weight.is_quantized:
            old.linears[f"{layer}.weight"] = _matrix(weight)
        else:
            _read_entry(old, f"{layer}.weight", weight)
        _read_entry(old, f"{layer}.bias", bias)
    elif key.endswith(TABLE):
        old.tables[f"{key.removesuffix(TABLE)}.weight"] = _matrix(value)
    elif value is None or key.endswith(MULTIPLIERS) or _is_bookkeeping(key, value):
        pass
    elif _is_plain(value):
        old.floats[key] = value.detach().to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
    elif isinstance(value, torch.Tensor) and value.is_quantized:  # A convolution.
        codes, scales, zeros = read_codes(value)
        old.floats[key] = ((codes - zeros) * scales).view(value.shape)
    else:
        raise ValueError(f"it is a {type(value).__name__}, not a tensor")


def _matrix(tensor: Any) -> QuantizedWeight:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_quantized and tensor.dim() == 2):
        raise ValueError("it is no quantized matrix")
    codes, scales, zeros = read_codes(tensor)
    if (zeros == SYMMETRIC.middle_code).all():
        return QuantizedWeight.from_codes(SYMMETRIC, codes, scales, None)
    # Our zero points are whole, so a row of an embedding shifts by up to half a step. One that lies all on one side
    # of zero would shift by more, and is rounded anew.
    whole = zeros.round()
    if (outside := ((whole < 0) | (whole > ASYMMETRIC.max_code))[:, 0]).any():
        anew = round_to_nearest((codes[outside] - zeros[outside]) * scales[outside], ASYMMETRIC, torch.float32)
        assert anew.zero_points is not None
        codes[outside], scales[outside], whole[outside] = anew.codes(), anew.scales, anew.zero_points.float()
    return QuantizedWeight.from_codes(ASYMMETRIC, codes, scales, whole)


def _add_input_scales(old: OldWeights, name: str, multipliers: Any, scale: Any, zero_point: Any) -> None:
    if multipliers is not None:
        values = old.floats.get(name)
        inputs = old.linears[name].inputs if values is None else values.shape[-1]
        if not (_is_plain(multipliers) and multipliers.shape == (inputs,) and is_finite(multipliers)):
            raise ValueError(f"it should have {inputs} finite multipliers")
        multipliers = multipliers.detach().to(torch.float32, copy=True)
        if values is not None and scale is None:  # Smoothed, but left float.
            values *= multipliers
        elif values is not None:
            old.linears[name] = _recover_codes(old.floats.pop(name))
    if name not in old.linears:
        return
    scales = InputScales(multipliers)
    if scale is not None or zero_point is not None:
        if not all(_is_plain(number) and number.numel() == 1 for number in (scale, zero_point)):
            raise ValueError("its inputs should have one scale and one zero point")
        if not 0 <= float(zero_point) <= 255:
            raise ValueError(f"the zero point of its inputs is {float(zero_point):g}, but must be from 0 to 255")
        scales = InputScales(multipliers, float(scale), int(zero_point) - 128)
    old.linears[name] = replace(old.linears[name], input_scales=scales)


def _recover_codes(values: torch.Tensor) -> QuantizedWeight:
    """The largest code of a row was 127 or -128, unless its scale was clipped to the smallest that there was."""
    if values.dim() != 2 or not values.numel() or not is_finite(values):
        raise ValueError("its weight is no matrix of finite numbers")
    peaks, smallest = values.abs().amax(1, keepdim=True), torch.finfo(torch.float32).eps
    scales = torch.stack([peaks / 127, peaks / 128]).clamp(min=smallest)  # [2, outputs, 1]
    codes = (values / scales).round().clamp(-128, 127)
    second = torch.gt(*(codes * scales - values).abs().sum(2, keepdim=True))
    return QuantizedWeight.from_codes(
        SYMMETRIC, torch.where(second, codes[1], codes[0]) + 128, torch.where(second, scales[1], scales[0]), None
    )


def _is_bookkeeping(key: str, value: Any) -> bool:
    # Some models have a parameter of their own called `scale`, with a value for each channel.
    return bool(BOOKKEEPING.search(key)) and not (isinstance(value, torch.Tensor) and value.numel() > 1)


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_quantized


def _flat(name: str) -> str:
    return name.replace(".", "_")
