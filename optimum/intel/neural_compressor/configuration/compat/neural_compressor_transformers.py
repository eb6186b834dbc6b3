"""The configs of `neural_compressor.transformers`, with the arguments and defaults that they had there."""

from dataclasses import replace
from typing import Any

import torch

from ..names import checks_keywords
from ..values import read_flag
from ..weight_only import INCWeightQuantizationConfig
from ..weight_spec import FLOAT_BITS, WeightSpec

# Programs repeat these in `modules_to_not_convert`, whatever their model calls its head.
HEAD_NAMES = ("lm_head", "transformer.output_layer", "embed_out")


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def _refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value:
            raise ValueError(f"{name}={value!r} is not supported: {reason}.")


def _passed_on(arguments: dict[str, Any], *handled: str) -> dict[str, Any]:
    """Of a constructor's `locals()`, the keywords that its base class takes."""
    named = {name: value for name, value in arguments.items() if name not in ("self", "__class__", *handled)}
    return {**named.pop("kwargs"), **named}


def calibration_defaults(dataset: Any) -> dict[str, int]:
    """Neural Compressor's. A model would take hours to write as much text as a dataset gives, so it writes ours."""
    return {"batch_size": 8} | ({} if dataset is None else {"num_samples": 128, "seq_len": 2048})


class _OneMethodConfig(INCWeightQuantizationConfig):
    def __init__(self, method: str, /, quant_lm_head: bool, weight_dtype: Any = None, **keywords: Any) -> None:
        keywords.setdefault("device", "auto")
        if str(keywords.pop("quant_method", method)).lower() != method:
            raise ValueError(f"quant_method of {type(self).__name__} is always {method}.")
        _refuse("this class fixes the bits. Use INCWeightQuantizationConfig", max_size=keywords.get("max_size"))
        if quant_lm_head and keywords.get("embedding_bits") == FLOAT_BITS:
            raise ValueError("quant_lm_head=True contradicts embedding_bits=16, which leaves the head float.")
        keywords.setdefault("embedding_bits", 8 if quant_lm_head else FLOAT_BITS)
        super().__init__(quant_method=method, **keywords)
        if weight_dtype not in (None, self.weight_dtype, f"{self.weight_dtype}_clip", f"{self.weight_dtype}_fullrange"):
            raise ValueError(
                f"weight_dtype={weight_dtype!r} is not supported: bits={self.bits} gives {self.weight_dtype}."
            )

    @property
    def weight_dtype(self) -> str:
        return f"int{self.bits}"

    @property
    def quant_lm_head(self) -> bool:
        return self.embedding_bits != FLOAT_BITS

    @quant_lm_head.setter
    def quant_lm_head(self, value: bool) -> None:
        self.embedding_bits = 8 if value else FLOAT_BITS

    def resolve(self) -> WeightSpec:
        spec = super().resolve()
        if self.quant_lm_head:
            return spec
        return replace(spec, skipped_modules=tuple(name for name in spec.skipped_modules if name not in HEAD_NAMES))


@checks_keywords
class RtnConfig(_OneMethodConfig):
    def __init__(
        self,
        bits: int = 4,
        group_size: int = 32,
        compute_dtype: str | torch.dtype | None = None,
        scale_dtype: str | torch.dtype | None = None,
        sym: bool = True,
        use_layer_wise: bool | None = None,
        quant_lm_head: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__("rtn", **_passed_on(locals()))


class _CalibratedConfig(_OneMethodConfig):
    n_samples = _alias("num_samples")

    def __init__(self, method: str, /, n_samples: int | None, **keywords: Any) -> None:
        keywords.setdefault("num_samples", n_samples)
        given = {name: value for name, value in keywords.items() if value is not None}
        keywords |= calibration_defaults(keywords["dataset"]) | given
        super().__init__(method, **keywords)


@checks_keywords
class GPTQConfig(_CalibratedConfig):
    blocksize = _alias("block_size")

    def __init__(
        self,
        bits: int = 4,
        tokenizer: Any = None,
        dataset: Any = None,
        batch_size: int = 8,
        group_size: int = 32,
        compute_dtype: str | torch.dtype | None = None,
        scale_dtype: str | torch.dtype | None = None,
        sym: bool = True,
        blocksize: int = 128,
        damp_percent: float = 0.1,
        desc_act: bool = False,
        n_samples: int | None = None,
        seq_len: int | None = None,
        static_groups: bool | None = None,
        use_mse_search: bool = False,
        true_sequential: bool = False,
        use_layer_wise: bool | None = None,
        quant_lm_head: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs = {"block_size": blocksize, "auto_scale": False} | kwargs
        static_groups = desc_act if static_groups is None else static_groups
        super().__init__("gptq", **_passed_on(locals(), "blocksize"))


@checks_keywords
class AwqConfig(_CalibratedConfig):
    def __init__(
        self,
        bits: int = 4,
        tokenizer: Any = None,
        dataset: Any = None,
        group_size: int = 32,
        compute_dtype: str | torch.dtype | None = None,
        weight_dtype: str | None = None,
        scale_dtype: str | torch.dtype | None = None,
        use_layer_wise: bool | None = None,
        n_samples: int | None = None,
        seq_len: int | None = None,
        auto_scale: bool = True,
        auto_clip: bool = True,
        zero_point: bool = True,
        absorb_layer_dict: dict[str, Any] | None = None,
        quant_lm_head: bool = False,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        _refuse("the layers that take in scales are found by running the model", absorb_layer_dict=absorb_layer_dict)
        _refuse("optimum-inc chooses its own kernels", backend=backend)
        if not read_flag("zero_point", zero_point) and not kwargs.setdefault("sym", True):
            raise ValueError("zero_point=False contradicts sym=False.")
        super().__init__("awq", **_passed_on(locals(), "zero_point", "absorb_layer_dict", "backend"))

    @property
    def zero_point(self) -> bool:
        return not self.sym

    @zero_point.setter
    def zero_point(self, value: bool) -> None:
        self.sym = not read_flag("zero_point", value)


@checks_keywords
class TeqConfig(_CalibratedConfig):
    def __init__(
        self,
        bits: int = 4,
        tokenizer: Any = None,
        dataset: Any = None,
        group_size: int = 32,
        compute_dtype: str | torch.dtype | None = None,
        weight_dtype: str | None = None,
        scale_dtype: str | torch.dtype | None = None,
        use_layer_wise: bool | None = None,
        n_samples: int | None = None,
        seq_len: int | None = None,
        sym: bool = True,
        folding: bool = False,
        absorb_layer_dict: dict[str, Any] | None = None,
        quant_lm_head: bool = False,
        **kwargs: Any,
    ) -> None:
        _refuse("the layers that take in scales are found by running the model", absorb_layer_dict=absorb_layer_dict)
        # False permits multiplications at run time. The format has none, so scales are folded either way.
        read_flag("folding", folding)
        super().__init__("teq", **_passed_on(locals(), "folding", "absorb_layer_dict"))


@checks_keywords
class AutoRoundConfig(_CalibratedConfig):
    def __init__(
        self,
        bits: int = 4,
        tokenizer: Any = None,
        dataset: Any = None,
        group_size: int = 128,
        compute_dtype: str | torch.dtype | None = None,
        weight_dtype: str | None = None,
        scale_dtype: str | torch.dtype | None = None,
        sym: bool = False,
        lr: float | None = None,
        minmax_lr: float | None = None,
        disable_quanted_input: bool | None = None,
        n_samples: int | None = None,
        seq_len: int | None = None,
        iters: int = 200,
        use_layer_wise: bool | None = None,
        quant_lm_head: bool = False,
        quant_nontext_module: bool = False,
        truncation: bool = False,
        gradient_accumulate_steps: int = 1,
        export_format: str = "itrex",
        **kwargs: Any,
    ) -> None:
        _refuse("each block is tuned behind the quantized ones", disable_quanted_input=disable_quanted_input)
        _refuse("calibration is on text alone", quant_nontext_module=quant_nontext_module, truncation=truncation)
        if export_format != "itrex":
            raise ValueError(f"export_format={export_format!r} is not supported: optimum-inc saves in one format.")
        keywords = _passed_on(locals(), "disable_quanted_input", "quant_nontext_module", "truncation", "export_format")
        super().__init__("autoround", **keywords)
