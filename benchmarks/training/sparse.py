"""A sparse classifier. It stops after --minutes, and the same command goes on from there."""

from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness.report import print_table
from benchmarks.training.sentences import accuracies, make_parser, read_rows, train_a_piece, training_arguments
from benchmarks.training.student import with_spans
from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCModelForSequenceClassification,
    INCTrainer,
    IntermediateLayersKnowledgeDistillationLossConfig,
    KnowledgeDistillationLossConfig,
    PostTrainingQuantConfig,
    WeightPruningConfig,
)

LOGITS_WEIGHT = 0.1  # Logits are several times the size of hidden states.


def sparse_trainer(options: Any, **shared: Any) -> Any:
    model, teacher = map(
        AutoModelForSequenceClassification.from_pretrained, (options.start or options.teacher, options.teacher)
    )
    model.get_input_embeddings().requires_grad_(False)
    blocks = [name for name, _ in model.named_modules() if name.split(".")[-2:-1] == ["layer"]]
    criterion: Any = IntermediateLayersKnowledgeDistillationLossConfig(
        [*blocks, [("", "logits")]], loss_weights=[*[1.0] * len(blocks), LOGITS_WEIGHT]
    )
    pruning = WeightPruningConfig(
        pruning_type="sparse_gpt", pattern="4x1", target_sparsity=options.sparsity, op_names=blocks, num_samples=512
    )
    if options.spans:
        criterion = KnowledgeDistillationLossConfig(temperature=2, loss_weights=[0, 1])
        shared["train_dataset"] = with_spans(shared["train_dataset"])
    if options.start:
        pruning = WeightPruningConfig(pruning_type="pattern_lock", op_names=blocks)
    args = training_arguments(
        options.output / "checkpoints",
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=32,
        warmup_steps=15,
        logging_steps=20,
    )
    distillation = DistillationConfig(teacher, criterion)
    return INCTrainer(model, args, pruning_config=pruning, distillation_config=distillation, **shared)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser("training.sparse")
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--start", help="the sparse-float of an earlier run, to train on with its zeros locked")
    parser.add_argument("--spans", action="store_true", help="distil the logits alone, also on spans of sentences")
    parser.add_argument("--epochs", type=float, default=1.5)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    options = parser.parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    shared = {"train_dataset": read_rows(options.train, tokenizer), "processing_class": tokenizer}
    sparse = sparse_trainer(options, **shared)
    if not train_a_piece(sparse, options.minutes):
        name = f"sparse, after {sparse.state.global_step} of {sparse.state.max_steps} steps"
        return print_table([{"Model": name} | accuracies(sparse.model, options.score, tokenizer)])
    dense, rows = INCTrainer(sparse.distillation_config.teacher_model, training_arguments(options.output), **shared), []
    for name, trainer in {"dense": dense, "sparse": sparse}.items():
        trainer.save_model(options.output / f"{name}-float")
        trainer.quantize(PostTrainingQuantConfig(approach="dynamic"))
        trainer.save_model(options.output / f"{name}-int8")
        for folder in (f"{name}-float", f"{name}-int8"):
            model = INCModelForSequenceClassification.from_pretrained(options.output / folder)
            rows.append({"Model": folder} | accuracies(model, options.score, tokenizer))
    print_table(rows)


if __name__ == "__main__":
    main()
