"""A small student, trained alone and distilled, from the same start and with the same batches."""

import json
from statistics import mean
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from optimum.intel.neural_compressor.configuration.distillation import (
    DistillationConfig,
    KnowledgeDistillationLossConfig,
)
from optimum.intel.neural_compressor.training.trainer import INCTrainer

from .sentences import Rows, accuracy, arguments, logits_on, make_parser, read_rows


def train_student(options: Any, rows: Rows, tokenizer: Any, seed: int, is_distilled: bool) -> Any:
    set_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(options.student, num_hidden_layers=options.layers)
    model.get_input_embeddings().requires_grad_(False)
    criterion = KnowledgeDistillationLossConfig(options.temperature, loss_weights=[1 - options.weight, options.weight])
    args = arguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=32,
        warmup_steps=20,
        seed=seed,
    )
    config = DistillationConfig(criterion=criterion) if is_distilled else None
    INCTrainer(model, args, train_dataset=rows, processing_class=tokenizer, distillation_config=config).train()
    return model


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--student", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--layers", type=int, default=2, help="how many of its first layers it keeps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--temperature", type=float, default=4)
    parser.add_argument("--weight", type=float, default=0.9, help="of the teacher's part of the loss")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    rows, scored = read_rows(options.train, tokenizer), [read_rows(path, tokenizer) for path in options.score]
    if not (cache := options.output / "teacher_logits.safetensors").exists():
        teacher = AutoModelForSequenceClassification.from_pretrained(options.teacher)
        save_file({"logits": logits_on(teacher, rows, tokenizer)}, cache)
    for row, logits in zip(rows, load_file(cache)["logits"].tolist(), strict=True):
        row["teacher_logits"] = logits
    for name, is_distilled in {"alone": False, "distilled": True}.items():
        models = (train_student(options, rows, tokenizer, seed, is_distilled) for seed in options.seeds)
        by_seed = torch.tensor([[accuracy(model, each, tokenizer) for each in scored] for model in models])
        for path, scores in zip(options.score, by_seed.T.tolist(), strict=True):
            print(json.dumps({"student": name, "file": path.name, "accuracy": scores, "mean": mean(scores)}))


if __name__ == "__main__":
    main()
