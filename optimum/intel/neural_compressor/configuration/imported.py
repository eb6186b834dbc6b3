"""How a model that another tool quantized runs here."""

from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..weight import Rounding
from .values import read_choice, read_dtype_name
from .weight_spec import FLOAT_BITS

IMPORT_OPTIONS = ("embedding_bits", "compute_dtype")


class ImportedConfig(QuantizationConfigMixin):
    """The `quantization_config` of such a model. Its report has the scheme of each layer."""

    quant_method: Any = "inc"

    def __init__(self, imported_from: str, embedding_bits: int | None = None, compute_dtype: Any = None) -> None:
        self.imported_from = str(imported_from)
        bits = 8 if embedding_bits is None else embedding_bits
        self.embedding_bits = int(read_choice("embedding_bits", bits, (8, FLOAT_BITS)))
        self.compute_dtype = read_dtype_name("compute_dtype", compute_dtype or "int8", "int8")

    @property
    def rounding(self) -> Rounding:
        return Rounding.ONCE if self.compute_dtype == "int8" else Rounding.NONE
