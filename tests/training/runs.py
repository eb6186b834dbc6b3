"""Short runs of the trainer on tiny models."""

import torch
from transformers import AutoModelForSequenceClassification, PrinterCallback, TrainerCallback, TrainingArguments

from optimum.intel.neural_compressor import INCTrainer
from tests.tiny import tiny_model, token_ids

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def classifier(**options):
    return tiny_model("bert", AutoModelForSequenceClassification, **NO_DROPOUT | options)


def teacher_like(model, size=0.05):
    """Changes `model`, so that it differs from a student that was made the same way."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model


def sentences(count=16, **columns):
    return [
        {"input_ids": ids, "attention_mask": (torch.arange(10) < 6 + index % 5).long(), "labels": index % 2}
        | {name: values[index] for name, values in columns.items()}
        for index, ids in enumerate(token_ids(count, 10))
    ]


def texts(count=16):
    rows = sentences(count)
    return [row | {"labels": row["input_ids"].masked_fill(row["attention_mask"] == 0, -100)} for row in rows]


def batch_of(rows):
    return {name: torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in rows[0]}


def make_trainer(folder, model=None, data=None, args=None, trainer_class=INCTrainer, **options):
    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "save_strategy": "no"}
    arguments = TrainingArguments(str(folder), **usual | (args or {}), use_cpu=True, disable_tqdm=True)
    model = classifier() if model is None and "model_init" not in options else model
    data = sentences() if data is None else data
    trainer = trainer_class(model, arguments, train_dataset=data, eval_dataset=data, **options)
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained(folder, model=None, data=None, args=None, **options):
    trainer = make_trainer(folder, model, data, args, **options)
    trainer.train()
    return trainer


def zero_shares(model, part="encoder"):
    weights = {name: p for name, p in model.named_parameters() if part in name and p.dim() == 2}
    return {name: float((weight == 0).float().mean()) for name, weight in weights.items()}


def sparsity(model, part="encoder"):
    weights = [p.flatten() for name, p in model.named_parameters() if part in name and p.dim() == 2]
    return float((torch.cat(weights) == 0).double().mean())


def largest_difference(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    return max(float((ours[name].float() - theirs[name].float()).abs().max()) for name in ours)


class AfterEachStep(TrainerCallback):
    def __init__(self, measure):
        self.measure, self.values = measure, []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.values.append(self.measure(model))
