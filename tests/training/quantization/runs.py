"""Small training runs. As a script, it makes them with two processes."""

import os
import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, TrainingArguments

from optimum.intel.neural_compressor import INCTrainer, INCWeightQuantizationConfig, QuantizationAwareTrainingConfig
from tests.tiny import tiny_model, token_ids

CONFIGS = {
    "int8": QuantizationAwareTrainingConfig,
    "3 bits": lambda: INCWeightQuantizationConfig(bits=3, group_size=32),
}


def classifier(dropout=0.0):
    options = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return tiny_model("bert", AutoModelForSequenceClassification, **options)


def labelled_rows(padding=3):
    """The padding is of tokens that the text does not have."""
    ids = token_ids(16, 9) % 100 + 3
    mask = torch.tensor([1] * 9 + [0] * padding)
    return [
        {"input_ids": torch.cat([row, torch.arange(200, 200 + padding)]), "attention_mask": mask, "labels": row[1] % 2}
        for row in ids
    ]


def text_rows():
    return [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in token_ids(16, 16)]


def make_trainer(folder, config, model=None, rows=None, parts=None, **arguments):
    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "save_strategy": "no"}
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to=[], **usual | arguments)
    rows = rows or labelled_rows()
    return INCTrainer(model or classifier(), args, None, rows, rows, quantization_config=config, **parts or {})


def trained(*args, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def state_of(trainer):
    """The weights, the learned scales and the ranges."""
    state = trainer.model.state_dict() | trainer.compression.find("quantization").state_dict()
    return {name: tensor.clone() for name, tensor in state.items()}


def in_batches_of(size, folder, config):
    """Every update takes all rows. Plain SGD does not magnify the last digits of a gradient, as Adam does."""
    return trained(folder, config, per_device_train_batch_size=size, max_steps=2, optim="sgd")


def one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for name, make_config in CONFIGS.items():
        save_file(state_of(in_batches_of(8, folder, make_config())), f"{folder}/{name}-{rank}.safetensors")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # Forked, since imports take longer than all the training.
    torch.multiprocessing.start_processes(one_rank, (sys.argv[1],), nprocs=2, start_method="fork")
