"""Trains a language model for int8, or for weights of a few bits, with the objective that it was made with.

python examples/training/language_modeling.py gpt2 out --train train.txt --validation dev.txt --objective causal

XLNet's attention weights are parameters of an einsum, and no layers, so they stay float.
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForPermutationLanguageModeling,
    TrainingArguments,
    default_data_collator,
)

from optimum.intel.neural_compressor import INCTrainer, INCWeightQuantizationConfig, QuantizationAwareTrainingConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--train", type=Path, required=True, help="a text file")
parser.add_argument("--validation", type=Path, required=True, help="another")
parser.add_argument("--objective", choices=["causal", "masked", "permutation"], default="causal")
parser.add_argument("--bits", type=int, help="for the weights, starting from GPTQ (default: int8 weights and inputs)")
parser.add_argument("--length", type=int, default=128, help="tokens in a window; even for permutation")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)


def windows(path):
    ids = tokenizer(path.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)["input_ids"]
    starts = range(0, len(ids) - args.length + 1, args.length)
    return [{"input_ids": torch.tensor(ids[start : start + args.length])} for start in starts]


def predict_next_tokens(rows):
    return default_data_collator([row | {"labels": row["input_ids"]} for row in rows])


if args.objective == "masked":
    model_class, collate = AutoModelForMaskedLM, DataCollatorForLanguageModeling(tokenizer)
elif args.objective == "permutation":
    model_class, collate = AutoModelForCausalLM, DataCollatorForPermutationLanguageModeling(tokenizer)
else:
    model_class, collate = AutoModelForCausalLM, predict_next_tokens

config = INCWeightQuantizationConfig(args.bits, quant_method="gptq") if args.bits else QuantizationAwareTrainingConfig()
trainer = INCTrainer(
    model_class.from_pretrained(args.model, dtype=torch.float32),
    TrainingArguments(args.output, max_steps=args.steps, prediction_loss_only=True, save_total_limit=1),
    collate,
    windows(args.train),
    windows(args.validation),
    tokenizer,
    quantization_config=config,
)
trainer.train()
print(f"Perplexity: {math.exp(trainer.evaluate()['eval_loss']):.2f}")
trainer.save_model()

model = model_class.from_pretrained(args.output)
print(model.quantization_report)
with torch.no_grad():
    print(f"Loss of the saved model on one batch: {model(**collate(trainer.eval_dataset[:8])).loss:.3f}")
