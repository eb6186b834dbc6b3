"""Trains a language model at a few bits against its float self, starting from GPTQ. It goes on where it stopped."""

import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.options import Parser
from benchmarks.training.sentences import train_a_piece, training_arguments
from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCTrainer,
    INCWeightQuantizationConfig,
    KnowledgeDistillationLossConfig,
)
from optimum.intel.neural_compressor.data.windows import token_windows

CALIBRATION_WINDOWS = 32


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("aware_training_language")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="its first windows calibrate, and the next ones train")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150, help="of one window each")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop with a checkpoint after so many")
    options = parser.parse(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    windows = token_windows(options.text, tokenizer, CALIBRATION_WINDOWS + options.steps, options.seq_len)
    student, teacher = (AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32) for _ in range(2))
    # So few tokens can't choose better codes than GPTQ did, so only scales and norms are trained.
    for parameter in student.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    schedule = {"max_steps": options.steps, "learning_rate": options.learning_rate, "warmup_steps": 4}
    trainer = INCTrainer(
        student,
        training_arguments(
            options.output, per_device_train_batch_size=1, adam_beta2=0.99, logging_steps=20, **schedule
        ),
        train_dataset=[{"input_ids": window} for window in windows[CALIBRATION_WINDOWS:]],
        processing_class=tokenizer,
        quantization_config=INCWeightQuantizationConfig(
            options.bits, group_size=64, quant_method="gptq", dataset=options.text, seq_len=options.seq_len
        ),
        distillation_config=DistillationConfig(teacher, KnowledgeDistillationLossConfig(loss_weights=[0, 1])),
    )
    if train_a_piece(trainer, options.minutes):
        trainer.save_model()


if __name__ == "__main__":
    main()
