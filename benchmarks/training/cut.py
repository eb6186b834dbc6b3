"""Cuts without training, so accuracy is not measured. `benchmarks.sparse --models` times the folders."""

from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness.report import print_table
from benchmarks.runners.ours import stored_bytes
from benchmarks.training.sentences import make_parser, read_rows, training_arguments
from optimum.intel.neural_compressor import INCTrainer, PostTrainingQuantConfig, WeightPruningConfig


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser("training.cut", scores=False)
    parser.add_argument("--channels", default="lin1", help="the layers that make the MLPs' channels")
    parser.add_argument("--sparsity", type=float, default=0.5)
    options = parser.parse(arguments)
    tokenizer, model = (
        each.from_pretrained(options.teacher) for each in (AutoTokenizer, AutoModelForSequenceClassification)
    )
    rows, args = read_rows(options.train, tokenizer), training_arguments(options.output, max_steps=1)
    entries: list[dict[str, Any]] = [{"pattern": "mha"}, {"pattern": "1xchannel", "op_names": [options.channels]}]
    trainer, folders = INCTrainer(model, args, train_dataset=rows, processing_class=tokenizer), []
    for name in ("whole", "cut"):
        if name == "cut":
            trainer.prune(WeightPruningConfig(entries, options.sparsity))
        folders += [options.output / f"{name}-float", options.output / f"{name}-int8"]
        trainer.save_model(folders[-2])
        trainer.quantize(PostTrainingQuantConfig(approach="dynamic"))
        trainer.save_model(folders[-1])
    sizes = {folder.name: stored_bytes(folder) for folder in folders}
    print_table({"Model": name, "Tensors, MB": f"{size / 1e6:.2f}"} for name, size in sizes.items())


if __name__ == "__main__":
    main()
