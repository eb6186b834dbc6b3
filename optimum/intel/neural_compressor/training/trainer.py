"""`INCTrainer` and `INCSeq2SeqTrainer`: Transformers' trainers, with pruning, distillation and quantization."""

import importlib
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer

from ..atomic import locked
from ..checkpoint.card import has_users_text, read_card, read_facts, write_card
from ..configuration.distillation import KnowledgeDistillationLossConfig
from ..configuration.names import checks_keywords
from ..conversion.int8.padding import IGNORED_LABEL
from ..nn.tensor import MatrixTensor
from .checkpoints import CheckpointingTrainer
from .compression import ORDER, Compression
from .distillation.logits import logits_of, soft_loss
from .pruning.technique import percent_of_zeros
from .ranks import whole
from .saving import check_not_input, save_final
from .technique import ForwardPass, Inputs, Technique, TrainingRun
from .unused_columns import NamesUnusedColumns
from .verbs import Verbs

# The module and class of each. They are imported when used.
TECHNIQUES = {
    "pruning": ("pruning.technique", "Pruning"),
    "distillation": ("distillation.technique", "Distillation"),
    "quantization": ("quantization.technique", "AwareTraining"),
}
TRAINERS_MARK = b"<!-- This model card has been generated automatically"


@checks_keywords
class INCTrainer(Verbs, NamesUnusedColumns, CheckpointingTrainer):
    """The configs take effect at `train()`. `save_model` writes the compressed model; checkpoints stay float."""

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        pruning_config: Any = None,
        distillation_config: Any = None,
        task: str | None = None,
        tokenizer: Any = None,
        **kwargs: Any,
    ) -> None:
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            raise ValueError("Give processing_class or tokenizer, not both.")
        self.task, self.compression = task, Compression()
        self.quantization_config = quantization_config
        self.pruning_config = pruning_config
        self.distillation_config = distillation_config
        self._new_techniques()  # A config of the wrong kind is refused at once.
        self._uses_cache = getattr(getattr(model, "config", None), "use_cache", None)  # Trainer turns it off.
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer if processing_class is None else processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=[self.compression, *(callbacks or ())],
            optimizers=optimizers,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            **kwargs,
        )

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._is_resumed, self._quantized_after = bool(resume_from_checkpoint), None
        if self.compression.techniques or self._new_techniques():
            self._check_not_input(self.args.output_dir)
        is_trial = (args[0] if args else kwargs.get("trial")) is not None  # Of a search. Each has a folder of its own.
        writes_checkpoints = self.args.save_strategy != "no" and self.is_world_process_zero()
        with locked(self.args.output_dir) if writes_checkpoints and not is_trial else nullcontext():
            if self.model_init is None:
                self._prepare(self.model)
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.quantization_config is not None:  # Programs go on to use it as the quantized model.
            self.model.eval()
        return output

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        self._uses_cache = getattr(getattr(model, "config", None), "use_cache", None)
        if getattr(self, "is_in_train", False):
            self.compression.reset()
            self._prepare(model.to(self.args.device) if self.place_model_on_device else model)
        return model

    def compute_loss(
        self, model: Any, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """In evaluation it is the task's loss alone."""
        columns = {name: inputs[name] for name in self._columns() if name in inputs}
        inputs = {name: value for name, value in inputs.items() if name not in columns}
        techniques = self.compression.techniques
        if not (techniques and model.training):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        for technique in techniques:
            technique.before_forward()
        # Some models' losses are means, and others' are shares of the whole update. Given only this batch's count, all
        # are means, which the techniques can mix. The share is applied afterwards.
        own_items, ranks, share = None, 1, 1.0
        if num_items_in_batch is not None:
            total, count = torch.as_tensor(num_items_in_batch), self._count_labels(inputs)
            own_items = torch.full_like(total, max(count, 1))
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            share = ranks * count / max(float(total.max()), 1)
        if all(each.needs_labels for each in techniques) or any(name in inputs for name in self.label_names):
            loss, outputs = super().compute_loss(model, dict(inputs), True, own_items)
        else:
            loss, outputs = torch.zeros((), device=self.args.device), model(**inputs)
        loss = loss.mean() / ranks
        for technique in techniques:
            loss = technique.loss(loss, ForwardPass(inputs, columns, outputs))
        return (loss * share, outputs) if return_outputs else loss * share

    def compute_distillation_loss(self, student_outputs: Any, teacher_outputs: Any) -> torch.Tensor:
        """The teacher's part of the loss. Each side is a tuple of logits: one, or those of start and end."""
        criterion = getattr(self.distillation_config, "criterion", None)
        if not isinstance(criterion, KnowledgeDistillationLossConfig):
            raise ValueError("compute_distillation_loss needs a distillation_config with a criterion on logits.")
        return soft_loss(criterion, logits_of(student_outputs, "student"), logits_of(teacher_outputs, "teacher"))

    def get_model_sparsity(self) -> float:
        """The percent of zeros in the 2-D and 4-D weights, embeddings included. 0.0 without compression."""
        return percent_of_zeros(self.model) if self.compression.techniques else 0.0

    def prediction_step(self, model: Any, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        inputs = {name: value for name, value in inputs.items() if name not in self._columns()}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def final_model(self) -> Any:
        """What `save_model` writes: a new model on the CPU, cut and quantized. Every rank must call it."""
        if self._quantized_after is not None:
            return self._quantized_after
        if waiting := [f"{technique.name}_config" for technique in self._new_techniques()]:
            raise ValueError(f"{' and '.join(waiting)} has not taken effect yet: call train() first.")
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
        final = self.compression.export(model, state, self.processing_class)
        if self._uses_cache is not None:
            final.config.use_cache = self._uses_cache
        return final

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        configs = [self._quantized_after, *(getattr(self, f"{name}_config") for name in ORDER)]
        if self._staging is not None or all(config is None for config in configs):
            return super().save_model(output_dir, _internal_call)
        self._check_not_input(output_dir or self.args.output_dir)
        final = self.final_model()
        if self.args.should_save:
            save_final(final, self.processing_class, self.compression.facts(), output_dir or self.args.output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Trainer's card gains our section. A README that the user wrote stays in the place of Trainer's."""
        folder = Path(self.args.output_dir)
        if not self.is_world_process_zero() or "card" not in read_facts(folder):
            return super().create_model_card(*args, **kwargs)
        if not has_users_text(card := read_card(folder)) or TRAINERS_MARK in card:
            super().create_model_card(*args, **kwargs)
        write_card(folder, self.hub_model_id)

    def _check_not_input(self, folder: str | os.PathLike[str]) -> None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        check_not_input(folder, model=model, teacher=getattr(self.distillation_config, "teacher_model", None))

    def _new_techniques(self) -> list[Technique]:
        """Those whose config is given, and which are not at work yet."""
        return [
            getattr(importlib.import_module(f"{__package__}.{module}"), class_name)(config)
            for name, (module, class_name) in TECHNIQUES.items()
            if (config := getattr(self, f"{name}_config")) is not None
            and config is not self.compression.configs.get(name)
        ]

    def _prepare(self, model: Any) -> None:
        if not (techniques := self._new_techniques()):
            return
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        if any(isinstance(parameter, MatrixTensor) for parameter in model.parameters()):
            raise ValueError(
                f"{techniques[0].name}_config is not supported for a model that is quantized already: "
                "give the float model, or train adapters without it."
            )
        if not hasattr(model, "save_pretrained"):
            raise TypeError(f"{type(model).__name__} is not a Transformers model, so it can't be compressed and saved.")
        is_fsdp_1 = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1
        if is_fsdp_1 or self.is_deepspeed_enabled:
            raise ValueError(
                f"{'FSDP version 1' if is_fsdp_1 else 'DeepSpeed'} is not supported, since it hides the layers' "
                "weights: use DDP or FSDP version 2."
            )
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
            raise ValueError(
                "cpu_ram_efficient_loading is not supported: every rank reads the weights before sharding."
            )
        before = set(model.parameters())
        if (
            first := next(self._batches(model, self.train_dataset, self.args.per_device_train_batch_size), None)
        ) is None:
            raise ValueError("The train_dataset is empty.")
        columns = {name: first[name] for name in self._columns() if name in first}

        def batches() -> Iterator[Inputs]:
            return (
                {k: v for k, v in inputs.items() if k not in columns}
                for inputs in self._batches(model, self.train_dataset, self.args.per_device_train_batch_size)
            )

        run = TrainingRun(
            self.args,
            self.processing_class,
            batches,
            columns,
            self._is_resumed,
            self.is_fsdp_enabled,
            self.compute_distillation_loss,
        )
        for technique in techniques:
            self.compression.add(technique, getattr(self, f"{technique.name}_config"), model, run)
        if self.optimizer is not None and (added := [p for p in model.parameters() if p not in before]):
            if self.lr_scheduler is not None and not self._created_lr_scheduler:
                raise ValueError(
                    "Quantization adds parameters that the given scheduler lacks: give the optimizer alone."
                )
            self.optimizer.add_param_group({"params": added, "weight_decay": 0.0})

    def _batches(self, model: Any, dataset: Any, size: int) -> Iterator[Inputs]:
        loader = DataLoader(
            dataset,
            size,
            shuffle=not isinstance(dataset, IterableDataset),
            collate_fn=self._get_collator_with_removed_columns(self.data_collator),
            generator=torch.Generator().manual_seed(self.args.seed),
        )
        for inputs in loader:
            yield send_to_device(dict(inputs), next(model.parameters()).device)

    def _columns(self) -> list[str]:
        return [name for each in (*self.compression.techniques, *self._new_techniques()) for name in each.columns]

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns += [name for name in self._columns() if name not in self._signature_columns]

    def _count_labels(self, inputs: Inputs) -> int:
        """As Trainer counts them for `num_items_in_batch`."""
        labels = inputs["labels"][..., 1:] if getattr(self, "_loss_shifts_labels", False) else inputs["labels"]
        return int(inputs.get("shift_labels", labels).ne(IGNORED_LABEL).sum())


class INCSeq2SeqTrainer(INCTrainer, Seq2SeqTrainer):
    """Evaluates with `generate` when `predict_with_generate` is set."""

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        max_length: int | None = None,
        num_beams: int | None = None,
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        gen_kwargs |= _given(max_length=max_length, num_beams=num_beams)
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **gen_kwargs)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        max_length: int | None = None,
        num_beams: int | None = None,
        **gen_kwargs: Any,
    ) -> Any:
        gen_kwargs |= _given(max_length=max_length, num_beams=num_beams)
        return super().predict(test_dataset, ignore_keys, metric_key_prefix, **gen_kwargs)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
