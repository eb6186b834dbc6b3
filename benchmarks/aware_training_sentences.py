"""Trains a sentence classifier for int8, and scores it in float, as training saw it, and on the kernels."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness.report import print_table
from benchmarks.training.sentences import accuracies, make_parser, read_rows, training_arguments
from optimum.intel.neural_compressor import INCTrainer, QuantizationAwareTrainingConfig


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser("aware_training_sentences")
    parser.add_argument("--steps", type=int, default=60, help="of 32 sentences each")
    parser.add_argument("--learning-rate", type=float, default=5e-6)
    options = parser.parse(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    original, model = (AutoModelForSequenceClassification.from_pretrained(options.teacher) for _ in range(2))
    schedule = {"max_steps": options.steps, "learning_rate": options.learning_rate}
    trainer = INCTrainer(
        model,
        training_arguments(options.output, per_device_train_batch_size=32, **schedule),
        train_dataset=read_rows(options.train, tokenizer),
        processing_class=tokenizer,
        quantization_config=QuantizationAwareTrainingConfig(),
    )
    trainer.train()
    trainer.save_model()
    saved = AutoModelForSequenceClassification.from_pretrained(options.output)
    print(saved.quantization_report)
    models = {"float": original, "in training": model, "saved": saved}
    print_table({"Model": name} | accuracies(each, options.score, tokenizer) for name, each in models.items())


if __name__ == "__main__":
    main()
