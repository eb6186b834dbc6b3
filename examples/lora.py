"""Trains a LoRA adapter on a quantized model, merges it, and saves both.

python examples/lora.py smol-int4 notes.txt smol-tuned
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

from optimum.intel.neural_compressor import INCModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a quantized model: a folder, or a name on the Hub")
parser.add_argument("text", type=Path, help="a text file to learn from; its last tenth is kept for scoring")
parser.add_argument("output", type=Path, help="gets the folders `adapter` and `merged`")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--length", type=int, default=128, help="tokens in a window")
parser.add_argument("--bits", type=int, help="of the merged layers; 8 if not given")
args = parser.parse_args()

ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8")).input_ids)
if len(ids) < 10 * args.length:
    parser.error(f"{args.text} has {len(ids)} tokens, and {10 * args.length} are needed")
windows = ids.unfold(0, args.length, args.length)
learnt, scored = windows[: -(len(windows) // 10)], windows[-(len(windows) // 10) :][:16]


@torch.no_grad()
def loss_of(model):
    rows = scored.to(model.device).split(1)
    return sum(float(model.eval()(input_ids=row, labels=row).loss) for row in rows) / len(rows)


model = INCModelForCausalLM.from_pretrained(args.model)
print(f"Loss before: {loss_of(model):.3f}")

model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"))
options = {"per_device_train_batch_size": 2, "learning_rate": 2e-4, "save_strategy": "no"}
arguments = TrainingArguments(str(args.output / "adapter"), max_steps=args.steps, **options)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": window, "labels": window} for window in learnt])
trainer.train()
trainer.save_model()
print(f"Loss with the adapter: {loss_of(model):.3f}")

model.merge_and_unload(bits=args.bits).save_pretrained(args.output / "merged")
print(f"Loss merged: {loss_of(INCModelForCausalLM.from_pretrained(args.output / 'merged')):.3f}")
