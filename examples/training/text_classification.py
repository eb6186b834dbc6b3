"""Fine-tunes a text classifier with quantization, pruning or distillation, or with any of them together.

python examples/training/text_classification.py distilbert/distilbert-base-uncased out \\
    --train train.csv --validation dev.csv --quantize --prune 0.8 \\
    --teacher distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

import argparse

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, pipeline

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCTrainer,
    QuantizationAwareTrainingConfig,
    WeightPruningConfig,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--train", required=True, help="a csv file with the columns text and label (0, 1 and so on)")
parser.add_argument("--validation", required=True, help="another such file")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--quantize", action="store_true", help="train for int8")
parser.add_argument("--prune", type=float, help="the share of weights to remove, in blocks of 4x1")
parser.add_argument("--teacher", help="a trained classifier with the same tokenizer")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
data = load_dataset("csv", data_files={"train": args.train, "validation": args.validation})
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=128), batched=True)
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=max(data["train"]["label"]) + 1)

configs = {}
if args.quantize:
    configs["quantization_config"] = QuantizationAwareTrainingConfig()
if args.prune:
    # The last third of training recovers from it.
    configs["pruning_config"] = WeightPruningConfig(target_sparsity=args.prune, end_step=args.steps * 2 // 3)
if args.teacher:
    configs["distillation_config"] = DistillationConfig(
        AutoModelForSequenceClassification.from_pretrained(args.teacher)
    )

trainer = INCTrainer(
    model,
    TrainingArguments(args.output, max_steps=args.steps, per_device_train_batch_size=16, save_total_limit=1),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    **configs,
)
trainer.train()
print(f"Accuracy: {trainer.evaluate()['eval_accuracy']:.1%}, with {trainer.get_model_sparsity():.0f}% zeros")
trainer.save_model()

print("Answer:", pipeline("text-classification", args.output, device="cpu")(data["validation"][0]["text"]))
