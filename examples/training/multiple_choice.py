"""Fine-tunes a model for int8 on questions with several answers to choose from.

python examples/training/multiple_choice.py distilbert/distilbert-base-uncased out \\
    --train train.jsonl --validation dev.jsonl
"""

import argparse

from datasets import load_dataset
from transformers import AutoModelForMultipleChoice, AutoTokenizer, DataCollatorForMultipleChoice, TrainingArguments

from optimum.intel.neural_compressor import INCModelForMultipleChoice, INCTrainer, QuantizationAwareTrainingConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument(
    "--train", required=True, help="JSON lines of question, choices (equally many) and label (an index)"
)
parser.add_argument("--validation", required=True, help="another such file")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)


def encode(row, **options):
    questions = [row["question"]] * len(row["choices"])
    return tokenizer(questions, row["choices"], truncation=True, max_length=128, **options)


data = load_dataset("json", data_files={"train": args.train, "validation": args.validation}).map(encode)
trainer = INCTrainer(
    AutoModelForMultipleChoice.from_pretrained(args.model),
    TrainingArguments(args.output, max_steps=args.steps, save_total_limit=1),
    DataCollatorForMultipleChoice(tokenizer),
    data["train"],
    data["validation"],
    tokenizer,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    quantization_config=QuantizationAwareTrainingConfig(),
)
trainer.train()
print(f"Accuracy: {trainer.evaluate()['eval_accuracy']:.1%}")
trainer.save_model()

model, row = INCModelForMultipleChoice.from_pretrained(args.output), data["validation"][0]
inputs = {name: values[None] for name, values in encode(row, padding=True, return_tensors="pt").items()}
print("Answer:", row["choices"][model(**inputs).logits.argmax()])
