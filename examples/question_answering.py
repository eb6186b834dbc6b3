"""Quantizes a model that finds answers in a passage to int8, and compares its answers with those of float32.

python examples/question_answering.py distilbert/distilbert-base-cased-distilled-squad squad-int8 \
    --dataset rajpurkar/squad
"""

import argparse

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from optimum.intel.neural_compressor import INCModelForQuestionAnswering, INCQuantizer, PostTrainingQuantConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dataset", required=True, help="a Hub name or a file, with the columns question and context")
parser.add_argument("--dataset-config", help="which part of a dataset on the Hub")
parser.add_argument("--approach", choices=["static", "dynamic"], default="static")
parser.add_argument("--num-samples", type=int, default=200, help="half calibrate, and the others are answered")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)


def encode(rows, **options):
    return tokenizer(rows["question"], rows["context"], truncation="only_second", **options)


@torch.no_grad()
def answer(model, row):
    """Transformers 5 has no pipeline for this task. The best span of at most 30 tokens of the context wins."""
    inputs = encode(row, return_tensors="pt")
    outputs = model(**inputs)
    in_context = torch.tensor([part == 1 for part in inputs.sequence_ids()])
    spans = (in_context[:, None] & in_context).triu().tril(29)
    scores = (outputs.start_logits.T + outputs.end_logits).where(spans, -torch.inf)
    first, last = divmod(int(scores.argmax()), len(scores))
    return row["context"][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]


model = AutoModelForQuestionAnswering.from_pretrained(args.model)
quantizer = INCQuantizer.from_pretrained(model)
rows = quantizer.get_calibration_dataset(
    args.dataset, args.num_samples, args.dataset_config, preprocess_function=encode
)
rows = rows.train_test_split(train_size=0.5, shuffle=False)

quantizer.quantize(PostTrainingQuantConfig(approach=args.approach), args.output, calibration_dataset=rows["train"])
quantized = INCModelForQuestionAnswering.from_pretrained(args.output)
print(quantized.quantization_report)

pairs = [(answer(model, row), answer(quantized, row)) for row in rows["test"]]
print(f"Question: {rows['test'][0]['question']}\nAnswer: {pairs[0][1]}")
print(f"int8 gives the answer of float32 to {sum(theirs == ours for theirs, ours in pairs)} of {len(pairs)} questions")
