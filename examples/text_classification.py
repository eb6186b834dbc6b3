"""Quantizes a text classifier to int8, and compares its accuracy with float32 on rows that calibration did not see.

python examples/text_classification.py distilbert/distilbert-base-uncased-finetuned-sst-2-english sst2-int8 \
    --dataset stanfordnlp/sst2 --column sentence
"""

import argparse

from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from optimum.intel.neural_compressor import INCModelForSequenceClassification, INCQuantizer, PostTrainingQuantConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dataset", required=True, help="a name on the Hub, or a csv, tsv, jsonl or parquet file")
parser.add_argument("--dataset-config", help="which part of a dataset on the Hub")
parser.add_argument("--column", default="text", help="the column of texts; that of class numbers is called label")
parser.add_argument("--approach", choices=["static", "dynamic"], default="static")
parser.add_argument("--num-samples", type=int, default=400, help="a quarter calibrate, and the others are scored")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model)
quantizer = INCQuantizer.from_pretrained(model)
rows = quantizer.get_calibration_dataset(
    args.dataset,
    args.num_samples,
    args.dataset_config,
    preprocess_function=lambda batch: tokenizer(batch[args.column], truncation=True),
).train_test_split(train_size=0.25, shuffle=False)
texts, labels = list(rows["test"][args.column]), list(rows["test"]["label"])

quantizer.quantize(PostTrainingQuantConfig(approach=args.approach), args.output, calibration_dataset=rows["train"])
quantized = INCModelForSequenceClassification.from_pretrained(args.output)
print(quantized.quantization_report)

for name, each in {"float32": model, "int8": quantized}.items():
    classify = pipeline("text-classification", each, tokenizer=tokenizer, device="cpu")
    answers = classify(texts, batch_size=16, truncation=True)
    right = sum(answer["label"] == each.config.id2label[label] for answer, label in zip(answers, labels, strict=True))
    print(f"{name}: {right} of {len(labels)} right")
