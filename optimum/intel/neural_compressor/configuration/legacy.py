"""`RtnConfig` and `GPTQConfig`, with the arguments and defaults that Neural Compressor gave them."""

from dataclasses import replace
from typing import Any

import torch

from .recipe import FLOAT_BITS, Recipe
from .weight_only import CALIBRATION_DEFAULTS, INCWeightQuantizationConfig

# Programs repeat these in `modules_to_not_convert`, whatever their model calls its head.
HEAD_NAMES = ("lm_head", "transformer.output_layer", "embed_out")


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class _LegacyConfig(INCWeightQuantizationConfig):
    def __init__(self, method: str, quant_lm_head: bool, /, **keywords: Any) -> None:
        self.device = keywords.pop("device", "auto")
        weight_dtype = keywords.pop("weight_dtype", None)
        if str(keywords.pop("quant_method", method)).lower() != method:
            raise ValueError(f"quant_method of {type(self).__name__} is always {method}.")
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

    def recipe(self) -> Recipe:
        if str(self.device) not in ("auto", "cpu"):
            raise ValueError(f"device={self.device!r} is not supported: optimum-inc runs on the CPU only.")
        recipe = super().recipe()
        if self.quant_lm_head:
            return recipe
        return replace(recipe, skipped_modules=tuple(name for name in recipe.skipped_modules if name not in HEAD_NAMES))


class RtnConfig(_LegacyConfig):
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
        super().__init__(
            "rtn",
            quant_lm_head,
            bits=bits,
            group_size=group_size,
            compute_dtype=compute_dtype,
            scale_dtype=scale_dtype,
            sym=sym,
            use_layer_wise=use_layer_wise,
            **kwargs,
        )


class GPTQConfig(_LegacyConfig):
    n_samples = _alias("num_samples")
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
        # A model would take hours to write the 128 samples of 2,048 tokens that a dataset gives.
        samples, length = (
            (CALIBRATION_DEFAULTS["num_samples"], CALIBRATION_DEFAULTS["seq_len"]) if dataset is None else (128, 2048)
        )
        super().__init__(
            "gptq",
            quant_lm_head,
            bits=bits,
            tokenizer=tokenizer,
            dataset=dataset,
            batch_size=batch_size,
            group_size=group_size,
            compute_dtype=compute_dtype,
            scale_dtype=scale_dtype,
            sym=sym,
            block_size=kwargs.pop("block_size", blocksize),
            damp_percent=damp_percent,
            desc_act=desc_act,
            num_samples=kwargs.pop("num_samples", samples if n_samples is None else n_samples),
            seq_len=length if seq_len is None else seq_len,
            static_groups=desc_act if static_groups is None else static_groups,
            use_mse_search=use_mse_search,
            true_sequential=true_sequential,
            use_layer_wise=use_layer_wise,
            **kwargs,
        )
