"""A small student from the same start: trained alone on the labels, and distilled from the teacher's stored logits.

The teacher also scores random spans of the training sentences, which have no labels. Both see about as many tokens.
"""

import random
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from benchmarks.harness.report import print_table
from benchmarks.training.sentences import Rows, accuracies, logits_on, make_parser, read_rows, training_arguments
from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCTrainer,
    KnowledgeDistillationLossConfig,
)

SPANS, SHORTEST_SPAN = 2, 2  # A span is half a sentence on average.
EPOCHS_ALONE = 2


def with_spans(rows: Rows) -> Rows:
    """Each keeps the sentence's first and last token, which are special."""
    chance, sequences = random.Random(0), [row["input_ids"] for row in rows]
    for first, *words, last in sequences * SPANS:
        length = chance.randint(min(SHORTEST_SPAN, len(words)), len(words))
        start = chance.randint(0, len(words) - length)
        sequences.append([first, *words[start : start + length], last])
    return [{"input_ids": ids} for ids in sorted(sequences, key=len)]


def with_teachers_logits(options: Any, rows: Rows, tokenizer: Any) -> Rows:
    if not (cache := options.output / "teacher_logits.safetensors").exists():
        teacher = AutoModelForSequenceClassification.from_pretrained(options.teacher)
        options.output.mkdir(parents=True, exist_ok=True)
        save_file({"logits": logits_on(teacher, rows, tokenizer)}, cache)
    return [row | {"teacher_logits": each} for row, each in zip(rows, load_file(cache)["logits"].tolist(), strict=True)]


def train_student(options: Any, tokenizer: Any, seed: int, rows: Rows, epochs: int, config: Any) -> Any:
    set_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(options.student, num_hidden_layers=options.layers)
    model.get_input_embeddings().requires_grad_(False)
    args = training_arguments(
        options.output,
        num_train_epochs=epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=32,
        warmup_steps=20,
        seed=seed,
    )
    INCTrainer(model, args, train_dataset=rows, processing_class=tokenizer, distillation_config=config).train()
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser("training.student")
    parser.add_argument("--student", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--layers", type=int, default=2, help="how many of its first layers it keeps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    options = parser.parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    rows = read_rows(options.train, tokenizer)
    config = DistillationConfig(criterion=KnowledgeDistillationLossConfig(temperature=2, loss_weights=[0, 1]))
    ways = {
        "alone": (rows, EPOCHS_ALONE, None),
        "distilled": (with_teachers_logits(options, with_spans(rows), tokenizer), 1, config),
    }
    print_table(
        {"Student": name, "Seed": str(seed)}
        | accuracies(train_student(options, tokenizer, seed, *way), options.score, tokenizer)
        for seed in options.seeds
        for name, way in ways.items()
    )


if __name__ == "__main__":
    main()
