"""INCTrainer on a GPU."""

import pytest
import torch
from transformers import TrainingArguments

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCModelForSequenceClassification,
    INCTrainer,
    WeightPruningConfig,
)
from tests.tiny import logits_of, relative_error
from tests.training.quantization.runs import CONFIGS, classifier
from tests.training.runs import sentences, sparsity, teacher_like


def train(folder, gpu, **configs):
    args = TrainingArguments(
        str(folder), max_steps=3, per_device_train_batch_size=4, disable_tqdm=True, optim="adamw_torch"
    )
    args.dataloader_pin_memory = False
    if gpu.type == "sim":  # Transformers does not know it.
        vars(args)["_setup_devices"] = gpu
    trainer = INCTrainer(classifier(), args, train_dataset=sentences(4), **configs)
    trainer.train()
    assert trainer.model.device == gpu
    trainer.save_model(folder / "model")
    return trainer, INCModelForSequenceClassification.from_pretrained(folder / "model", device_map=gpu)


@pytest.mark.parametrize("kind", CONFIGS)
def test_what_was_trained_there_with_rounding_is_what_is_saved(kind, gpu, tmp_path):
    trainer, loaded = train(tmp_path, gpu, quantization_config=CONFIGS[kind]())
    ids = torch.stack([row["input_ids"] for row in sentences(4)]).to(gpu)
    assert loaded.is_quantized and relative_error(logits_of(loaded, ids), logits_of(trainer.model.eval(), ids)) < 0.05


@pytest.mark.parametrize("options", [{"pruning_type": "snip_momentum", "end_step": 1}, {"pruning_type": "sparse_gpt"}])
def test_pruning_with_a_teacher_reaches_its_target_there(options, gpu, tmp_path):
    pruning = WeightPruningConfig(target_sparsity=0.5, pattern="4x1", **options)
    _, loaded = train(
        tmp_path, gpu, pruning_config=pruning, distillation_config=DistillationConfig(teacher_like(classifier()))
    )
    assert sparsity(loaded.cpu()) == pytest.approx(0.5, abs=0.03)
