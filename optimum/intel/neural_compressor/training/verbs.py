"""ITREX's verbs. Each returns the final model, and `save_model` then writes it.

A technique stays at work in later calls: a model that is pruned first keeps its zeros when it is quantized.
"""

import copy
from typing import Any

import torch

from ..configuration.distillation import DistillationConfig
from ..configuration.int8_spec import Int8Spec
from ..configuration.post_training import PostTrainingQuantConfig
from ..configuration.pruning import WeightPruningConfig
from ..configuration.values import read_count
from ..conversion.int8.batches import USUAL_SAMPLES, Batches
from ..conversion.request import resolve
from ..integrations.hf_quantizer import quantize_in_place
from ..loading.load import load_model
from .latency import time_batches

TIMED_BATCHES = 20


class Verbs:
    """A part of `INCTrainer`."""

    _quantized_after: Any = None  # What post-training quantization made of the model. Training again discards it.

    def quantize(
        self: Any,
        quant_config: Any = None,
        provider: str = "inc",
        eval_func: Any = None,
        train_func: Any = None,
        calib_dataloader: Any = None,
    ) -> Any:
        """A `PostTrainingQuantConfig` calibrates on the training set. The other configs train."""
        _check(provider, train_func=train_func)
        config = _given("quant_config", quant_config, self.quantization_config)
        if isinstance(config, PostTrainingQuantConfig):
            return self._quantize_after(config, eval_func, calib_dataloader)
        _check(provider, eval_func=eval_func, calib_dataloader=calib_dataloader)
        return self._train_with(quantization_config=config)

    def prune(
        self: Any, pruning_config: Any = None, provider: str = "inc", eval_func: Any = None, train_func: Any = None
    ) -> Any:
        _check(provider, eval_func=eval_func, train_func=train_func)
        return self._train_with(pruning_config=_given("pruning_config", pruning_config, self.pruning_config))

    def distill(
        self: Any,
        distillation_config: Any = None,
        teacher_model: Any = None,
        provider: str = "inc",
        eval_func: Any = None,
        train_func: Any = None,
    ) -> Any:
        _check(provider, eval_func=eval_func, train_func=train_func)
        config = _given("distillation_config", distillation_config, self.distillation_config)
        return self._train_with(distillation_config=_with_teacher(config, teacher_model))

    def orchestrate_optimizations(
        self: Any, config_list: Any, teacher_model: Any = None, eval_func: Any = None, train_func: Any = None
    ) -> Any:
        """All in one run of training. A `PostTrainingQuantConfig` follows it."""
        kinds = {WeightPruningConfig: "pruning_config", DistillationConfig: "distillation_config"}
        configs = {kinds.get(type(config), "quantization_config"): config for config in config_list}
        if not configs or len(configs) < len(config_list):
            raise ValueError(
                "config_list takes one to three configs: one each of pruning, distillation and quantization."
            )
        if teacher_model is not None:
            config = _given("A DistillationConfig", configs.get("distillation_config"), self.distillation_config)
            configs["distillation_config"] = _with_teacher(config, teacher_model)
        if not isinstance(configs.get("quantization_config"), PostTrainingQuantConfig):
            _check("inc", eval_func=eval_func, train_func=train_func)
            return self._train_with(**configs)
        _check("inc", train_func=train_func)
        last = configs.pop("quantization_config")
        self._check_not_quantized()
        if configs:
            self._train_with(**configs)
        return self._quantize_after(last, eval_func, None)

    def benchmark(
        self: Any,
        model_name_or_path: Any = None,
        backend: str = "torch",
        batch_size: int = 8,
        cores_per_instance: int = 4,
        num_of_instance: int = -1,
        torchscript: bool = False,
        generate: bool = False,
        **kwargs: Any,
    ) -> None:
        """Prints the latency and throughput of the final model, or of a saved one, on the evaluation set."""
        refused = {f"backend={backend!r}": backend != "torch", "torchscript": torchscript}
        refused |= {f"num_of_instance={num_of_instance}": num_of_instance not in (-1, 1)} | dict.fromkeys(kwargs, True)
        if names := [name for name, is_given in refused.items() if is_given]:
            raise ValueError(f"benchmark times one PyTorch model in this process, and does not support {names[0]}.")
        threads = min(read_count("cores_per_instance", cores_per_instance), torch.get_num_threads())
        if self.eval_dataset is None or isinstance(self.eval_dataset, dict):
            raise ValueError("benchmark needs one eval_dataset.")
        model = self.final_model() if model_name_or_path is None else load_model(model_name_or_path, None)
        if generate and not model.can_generate():
            raise ValueError(f"generate=True is not supported: {type(model).__name__} has no language head.")
        batches = self._batches(model, self.eval_dataset, read_count("batch_size", batch_size))
        # A decoder's inputs come from the labels.
        unused = {*self._columns(), *(() if model.config.is_encoder_decoder and not generate else self.label_names)}
        inputs = [
            {k: v for k, v in batch.items() if k not in unused}
            for _, batch in zip(range(TIMED_BATCHES), batches, strict=False)
        ]
        seconds, examples = time_batches(model.generate if generate else model, inputs, threads)
        print(f"Batch size: {batch_size}\nThreads: {threads}")
        print(
            f"Latency: {1000 * seconds / len(inputs):.3f} ms a batch\nThroughput: {examples / seconds:.3f} samples/sec"
        )

    def _train_with(self: Any, **configs: Any) -> Any:
        before = {name: getattr(self, name) for name in configs}
        vars(self).update(configs)
        try:
            self._new_techniques()
        except Exception:
            vars(self).update(before)
            raise
        self.train(self.args.resume_from_checkpoint if not self.state.global_step else None)
        return self.final_model()

    def _quantize_after(self: Any, config: Any, evaluate: Any, loader: Any) -> Any:
        self._check_not_quantized()
        self._quantized_after, calibrate = None, None
        model, request = self.final_model(), resolve(config)
        if not isinstance(request.spec, Int8Spec):  # Weight-only, which finds its own text.
            _check("inc", eval_func=evaluate, calib_dataloader=loader)
        elif loader is not None or self.train_dataset is not None:
            collate = self._get_collator_with_removed_columns(self.data_collator)
            data, collate = (self.train_dataset, collate) if loader is None else (loader, None)
            limit = request.spec.max_samples or USUAL_SAMPLES
            calibrate = Batches(model, data, self.args.per_device_eval_batch_size, collate, True, limit, self.args.seed)
        self._quantized_after = quantize_in_place(
            model, request, self.processing_class, torch.float32, calibrate=calibrate, evaluate=evaluate
        )
        return self._quantized_after

    def _check_not_quantized(self: Any) -> None:
        if self.quantization_config is not None:
            raise ValueError("The trainer has a quantization_config already, so it can't quantize after training too.")


def _given(argument: str, config: Any, trainers_own: Any) -> Any:
    if config is None and trainers_own is None:
        raise ValueError(f"{argument} is needed, here or in the trainer's constructor.")
    return trainers_own if config is None else config


def _with_teacher(config: Any, teacher: Any) -> Any:
    if teacher is None or not isinstance(config, DistillationConfig):
        return config
    if config.teacher_model not in (None, teacher):
        raise ValueError("teacher_model is not the teacher of the DistillationConfig: give only one.")
    return DistillationConfig(teacher, copy.copy(config.criterion))


def _check(provider: str, **unused: Any) -> None:
    if provider != "inc":
        raise ValueError(f"provider={provider!r} is not supported: use 'inc'.")
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(
            f"{given[0]} is not supported here: the trainer's own loop, data and compute_metrics are used."
        )
