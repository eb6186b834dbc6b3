"""Quantizes a language model, and compares its perplexity with float32 on text that calibration did not see.

python examples/language_modeling.py HuggingFaceTB/SmolLM2-135M-Instruct smol-int4 \
    --dataset Salesforce/wikitext --dataset-config wikitext-2-raw-v1
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCQuantizer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dataset", required=True, help="a name on the Hub, or a txt, csv, jsonl or parquet file")
parser.add_argument("--dataset-config", help="which part of a dataset on the Hub")
parser.add_argument("--column", default="text", help="the column of texts")
parser.add_argument("--approach", choices=["weight_only", "static", "dynamic"], default="weight_only")
parser.add_argument("--num-samples", type=int, default=300, help="rows to read: half calibrate, and half are scored")
parser.add_argument("--seq-len", type=int, default=256)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
quantizer = INCQuantizer.from_pretrained(model)
texts = quantizer.get_calibration_dataset(args.dataset, args.num_samples, args.dataset_config)[args.column]
ids = tokenizer("\n".join(texts), return_tensors="pt", verbose=False).input_ids[0]
if len(ids) < 2 * args.seq_len:
    parser.error(f"the rows have {len(ids)} tokens, fewer than twice --seq-len")
calibration, held_out = ids.unfold(0, args.seq_len, args.seq_len).tensor_split(2)

if args.approach == "weight_only":
    config = INCWeightQuantizationConfig(quant_method="gptq", num_samples=len(calibration), seq_len=args.seq_len)
else:
    config = PostTrainingQuantConfig(approach=args.approach)
quantizer.quantize(config, args.output, calibration_dataset=[{"input_ids": window} for window in calibration])
quantized = INCModelForCausalLM.from_pretrained(args.output)
print(quantized.quantization_report)

for name, each in {"float32": model, args.approach: quantized}.items():
    with torch.no_grad():
        losses = torch.stack([each(window, labels=window).loss for window in held_out.split(1)])
    print(f"{name}: perplexity {losses.mean().exp():.2f}")
