"""Prunes the MLPs of an extractive question-answering model while fine-tuning it. The saved model is narrower.

python examples/training/question_answering.py distilbert/distilbert-base-cased-distilled-squad out \\
    --train train.jsonl --validation dev.jsonl --layers ffn.lin2
"""

import argparse

from datasets import load_dataset
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, TrainingArguments

from optimum.intel.neural_compressor import INCModelForQuestionAnswering, INCTrainer, WeightPruningConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--train", required=True, help="JSON lines of question, context and answers, as SQuAD has them")
parser.add_argument("--validation", required=True, help="another such file")
parser.add_argument("--layers", required=True, help="a regular expression for the second layer of each MLP")
parser.add_argument("--sparsity", type=float, default=0.5, help="the share of their inputs to remove")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForQuestionAnswering.from_pretrained(args.model)
length = min(384, model.config.max_position_embeddings)


def encode(row, **options):
    return tokenizer(row["question"], row["context"], truncation="only_second", max_length=length, **options)


def with_positions(row):
    """An answer that is absent, or was cut off, is at position 0."""
    inputs, start, end = encode(row), None, None
    if row["answers"]["text"]:
        first = row["answers"]["answer_start"][0]
        start, end = (
            inputs.char_to_token(at, sequence_index=1) for at in (first, first + len(row["answers"]["text"][0]) - 1)
        )
    start, end = (0, 0) if None in (start, end) else (start, end)
    return {**inputs, "start_positions": start, "end_positions": end}


def exact_spans(result):
    (starts, ends), (true_starts, true_ends) = result.predictions, result.label_ids
    return {"exact": ((starts.argmax(1) == true_starts) & (ends.argmax(1) == true_ends)).mean()}


data = load_dataset("json", data_files={"train": args.train, "validation": args.validation}).map(with_positions)
trainer = INCTrainer(
    model,
    TrainingArguments(args.output, max_steps=args.steps, save_total_limit=1),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=exact_spans,
    pruning_config=WeightPruningConfig(
        target_sparsity=args.sparsity, pattern="channelx1", op_names=[args.layers], end_step=args.steps * 2 // 3
    ),
)
trainer.train()
print(f"Exact spans: {trainer.evaluate()['eval_exact']:.1%}")
trainer.save_model()

pruned = INCModelForQuestionAnswering.from_pretrained(args.output)
print(f"Parameters: {model.num_parameters():,} to {pruned.num_parameters():,}")
inputs = encode(data["validation"][0], return_tensors="pt")
outputs = pruned(**inputs)
start = outputs.start_logits[0].argmax()
end = start + outputs.end_logits[0, start:].argmax()
print("Answer:", tokenizer.decode(inputs["input_ids"][0, start : end + 1]))
