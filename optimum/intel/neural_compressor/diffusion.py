"""`INCStableDiffusionPipeline`: a Stable Diffusion pipeline whose UNet, VAE and text encoder may be int8."""

import inspect
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .checkpoint.card import CARD_FILE
from .checkpoint.checksums import add_checksums
from .checkpoint.component import equip_component, refuse_save_options
from .checkpoint.folder import replacing, write_json
from .checkpoint.hub import Upload
from .checkpoint.origin import find_origin
from .checkpoint.ownership import check_output
from .checkpoint.report import Report
from .configuration.int8_spec import Int8Spec
from .configuration.post_training import PostTrainingQuantConfig
from .configuration.values import read_count
from .conversion.model.state import give_own_config
from .conversion.pipeline import convert
from .integrations.hf_quantizer import finish_quantized
from .loading.diffusers import COMPONENTS, diffusers, load_pipeline
from .model_files import Source
from .nn.layers import memory_footprint
from .nn.tensor import MatrixTensor

LOADER = "INCStableDiffusionPipeline"
# Calibration sets these itself, or has no use for them.
OWN_CALL_OPTIONS = {"self", "kwargs", "prompt", "prompt_embeds", "generator", "output_type", "return_dict"}
# Without prompts, this runs once, to find the layers whose inputs have outliers.
PROBE_PROMPT, PROBE_STEPS = "a photograph of a red house beside a lake", 2


class INCStableDiffusionPipeline(diffusers.StableDiffusionPipeline):
    """docs/int8.md describes it."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """The keywords are those of `StableDiffusionPipeline.from_pretrained`."""
        source = os.path.expanduser(pretrained_model_name_or_path)
        return load_pipeline(super().from_pretrained, source, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """The folder appears whole or not at all."""
        name = Path(save_directory).resolve().name
        upload = Upload.take(kwargs, name) if kwargs.pop("push_to_hub", False) else None
        refuse_save_options(kwargs)
        if upload:
            upload.push(self._write, save_directory)
        else:
            self._write(save_directory)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        upload = Upload.take(kwargs, repo_id)
        refuse_save_options(kwargs)
        return upload.push(self._write)

    def _write(self, save_directory: str | os.PathLike[str]) -> None:
        card = {"origin": find_origin(Source.of(self)), "library": "diffusers", "loader": LOADER}
        modules = {name: part for name, part in self.components.items() if isinstance(part, nn.Module)}
        check_output(save_directory)
        for name in filter(lambda name: _is_quantized(modules[name]), modules):
            check_output(Path(save_directory, name))  # Float weights are not replaced by quantized ones.
        with replacing(save_directory, sum(map(memory_footprint, modules.values()))) as draft:
            super().save_pretrained(draft.folder)
            index = draft.folder / self.config_name  # diffusers looks the class up in its own package.
            write_json(index, json.loads(index.read_bytes()) | {"_class_name": "StableDiffusionPipeline"})
            for part_of_card in draft.folder.glob(f"*/{CARD_FILE}"):
                part_of_card.unlink()
            for name in (name for name, module in modules.items() if not _is_quantized(module)):
                add_checksums(sorted((draft.folder / name).glob("*.safetensors")))
            draft.facts = {"card": card}

    def quantize(
        self,
        quantization_config: PostTrainingQuantConfig,
        prompts: str | Iterable[str] | None = None,
        components: str | Iterable[str] = COMPONENTS,
        *,
        eval_fn: Callable[[Any], Any] | None = None,
        seed: int = 42,
        **call_options: Any,
    ) -> "INCStableDiffusionPipeline":
        """Makes `components` int8, in place, and returns the pipeline. After an error it is as it was.

        Calibration makes an image of each prompt with `call_options`, such as `num_inference_steps`, and sees every
        step. `eval_fn(pipeline)` gives a score, and turns accuracy-aware tuning on.
        """
        spec = _read_spec(quantization_config, has_prompts=prompts is not None)
        parts = self._float_parts(components)
        if refused := call_options.keys() - (inspect.signature(self.__call__).parameters.keys() - OWN_CALL_OPTIONS):
            raise ValueError(f"quantize does not support {', '.join(sorted(refused))}.")
        if not (eval_fn is None or callable(eval_fn)):
            raise TypeError(f"eval_fn must be a function of the pipeline, not {type(eval_fn).__name__}.")
        texts = [PROBE_PROMPT] if prompts is None else _read_prompts(prompts)[: spec.max_samples]
        if prompts is None:
            call_options.setdefault("num_inference_steps", PROBE_STEPS)
        if "num_inference_steps" in call_options:
            call_options["num_inference_steps"] = read_count("num_inference_steps", call_options["num_inference_steps"])

        def calibrate(_: nn.Module) -> None:
            generator = torch.Generator().manual_seed(seed)
            for text in texts:
                latents = self(text, generator=generator, output_type="latent", **call_options).images
                if "vae" in parts:
                    image = self.vae.decode(latents / self.vae.config.scaling_factor).sample
                    self.vae.encode(image.clamp(-1, 1))  # Image-to-image pipelines share the VAE.

        # As one module, all are calibrated in one run. `op_name_dict` sees names such as "unet.conv_in".
        report = convert(parts, spec, calibrate, eval_fn and (lambda _: eval_fn(self)))
        report.calibration_samples = 0 if prompts is None else len(texts)
        for name, module in parts.items():
            _finish(module, quantization_config, _report_of(name, module, report))
        return self

    def _float_parts(self, components: str | Iterable[str]) -> nn.ModuleDict:
        names = [components] if isinstance(components, str) else list(components)
        if not names or not set(names) <= set(COMPONENTS):
            raise ValueError(f"components={components!r} is not supported: use some of {', '.join(COMPONENTS)}.")
        for name in COMPONENTS:
            if (module := getattr(self, name)) is None:
                raise ValueError(f"The pipeline has no {name}, so it can't be run to quantize it.")
            if module.dtype != torch.float32:
                raise ValueError(f"The {name} is in {module.dtype}: load the pipeline with dtype=torch.float32.")
        return nn.ModuleDict({name: getattr(self, name) for name in COMPONENTS if name in names})


def _read_spec(config: Any, has_prompts: bool) -> Int8Spec:
    if not isinstance(config, PostTrainingQuantConfig) or config.is_weight_only:
        raise ValueError("A pipeline takes a PostTrainingQuantConfig whose approach is 'dynamic', 'static' or 'auto'.")
    spec = config.resolve()
    if spec.example_inputs is not None:
        raise ValueError("example_inputs is not supported for a pipeline: give prompts.")
    if has_prompts:
        return spec
    needs = {"approach='static'": spec.static, "smooth_quant": spec.alphas}
    if given := [name for name, value in (needs | {"calibration_sampling_size": spec.max_samples}).items() if value]:
        raise ValueError(f"{given[0]} needs prompts to calibrate on.")
    return replace(spec, static=False)


def _read_prompts(prompts: str | Iterable[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts:
        raise ValueError("prompts is empty: give at least one.")
    if others := [text for text in texts if not isinstance(text, str)]:
        raise ValueError(f"prompts must be strings, not {type(others[0]).__name__}: of a dataset, give one column.")
    return texts


def _report_of(name: str, module: nn.Module, report: Report) -> Report:
    prefix = f"{name}."
    layers = [replace(row, name=row.name.removeprefix(prefix)) for row in report.layers if row.name.startswith(prefix)]
    float_bytes = sum(parameter.numel() * parameter.dtype.itemsize for parameter in module.parameters())
    return replace(report, float_bytes=float_bytes, layers=layers)


def _is_quantized(module: nn.Module) -> bool:
    return any(isinstance(parameter, MatrixTensor) for parameter in module.parameters())


def _finish(module: nn.Module, config: PostTrainingQuantConfig, report: Report) -> None:
    if not _is_quantized(module):
        module.quantization_report = report  # type: ignore[assignment]
    elif isinstance(module, PreTrainedModel):
        give_own_config(module)
        finish_quantized(module, config, report)
    else:
        equip_component(module, config.to_dict(), report)
