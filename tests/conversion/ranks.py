"""Run under torchrun by test_ranks.py: `-m tests.conversion.ranks FOLDER`."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from optimum.intel.neural_compressor import INCQuantizer, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.algorithms.gptq import Solver
from optimum.intel.neural_compressor.algorithms.hessian import Hessian
from tests.tiny import tiny_model, token_ids

TEXT = {"dataset": token_ids(8, 32).tolist(), "seq_len": 32, "batch_size": 4}
CASES = {
    "gptq": ("llama", {"quant_method": "gptq", **TEXT}),
    "rtn": ("llama", {}),
    "one batch": ("llama", {"quant_method": "awq", **TEXT, "batch_size": 8, "use_layer_wise": True}),
    "rare experts": ("mixtral", {"quant_method": "gptq", "dataset": [[5, 6, 7, 8]], "seq_len": 2, "batch_size": 1}),
    "own text": ("llama", {"max_size": "90kB", "num_samples": 3, "seq_len": 32, "batch_size": 1}),
    "best": ("llama", {"quant_method": "best", **TEXT}),
}


def quantize(case, folder):
    """Returns the model, and this process's work: the tokens that it took in, and the Hessians that it factored."""
    model_type, options = CASES[case]
    quantizer = INCQuantizer.from_pretrained(tiny_model(model_type))
    with (
        mock.patch.object(Hessian, "add", autospec=True, side_effect=Hessian.add) as add,
        mock.patch.object(Solver, "__init__", autospec=True, side_effect=Solver.__init__) as factor,
    ):
        quantizer.quantize(INCWeightQuantizationConfig(**options), folder / case)
    return quantizer._quantized_model, [sum(c.args[1][..., 0].numel() for c in add.call_args_list), factor.call_count]


if __name__ == "__main__":
    folder, facts = Path(sys.argv[1]), {}
    for case in CASES:
        model, work = quantize(case, folder)
        facts[case] = {"work": work, "logits": model(token_ids()).logits.sum().item()}
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(facts))
