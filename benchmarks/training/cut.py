"""Size and speed of a classifier with heads and channels cut out, beside the whole one. Accuracy is not measured."""

import json
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from optimum.intel.neural_compressor.configuration.post_training import PostTrainingQuantConfig
from optimum.intel.neural_compressor.configuration.pruning import WeightPruningConfig
from optimum.intel.neural_compressor.modeling import INCModelForSequenceClassification
from optimum.intel.neural_compressor.training.latency import time_batches
from optimum.intel.neural_compressor.training.trainer import INCTrainer

from .sentences import arguments, make_parser, read_rows

ROUNDS, TOKENS = 30, 128


def main() -> None:
    parser = make_parser(__doc__, scores=False)
    parser.add_argument("--channels", default="lin1", help="the layers that make the MLPs' channels")
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    tokenizer, model = (
        each.from_pretrained(options.teacher) for each in (AutoTokenizer, AutoModelForSequenceClassification)
    )
    rows, args = read_rows(options.train, tokenizer), arguments(options.output, max_steps=1)
    entries: list[dict[str, Any]] = [{"pattern": "mha"}, {"pattern": "1xchannel", "op_names": [options.channels]}]
    trainer, folders = INCTrainer(model, args, train_dataset=rows, processing_class=tokenizer), []
    for name in ("whole", "cut"):
        if name == "cut":
            trainer.prune(WeightPruningConfig(entries, options.sparsity))
        folders += [options.output / f"{name}-float", options.output / f"{name}-int8"]
        trainer.save_model(folders[-2])
        trainer.quantize(PostTrainingQuantConfig(approach="dynamic"))
        trainer.save_model(folders[-1])
    models = [INCModelForSequenceClassification.from_pretrained(folder) for folder in folders]
    batch = {"input_ids": torch.tensor([[token for row in rows for token in row["input_ids"]][:TOKENS]])}
    seconds = torch.tensor(
        [[time_batches(each, [batch], options.threads)[0] for each in models] for _ in range(ROUNDS)]
    )
    for folder, best in zip(folders, seconds.amin(0).tolist(), strict=True):
        size = (folder / "model.safetensors").stat().st_size
        print(json.dumps({"model": folder.name, "MB": round(size / 1e6, 1), "ms": round(1000 * best, 1)}))


if __name__ == "__main__":
    main()
