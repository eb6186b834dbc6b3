"""A quantized model's `save_pretrained` and `push_to_hub`."""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .checkpoint.companions import copy_companions
from .checkpoint.hub import Upload
from .checkpoint.origin import find_origin
from .checkpoint.writer import write_folder
from .nn.layers import has_adapters
from .task_names import loader_of

METHOD = "inc"
# A shard is in memory whole while it is written.
USUAL_SHARD, LAYER_WISE_SHARD = "5GB", "500MB"


class Preprocessors(NamedTuple):
    """What is saved beside a model: its tokenizer, and the files of its processor where it came from."""

    tokenizer: Any
    source: str

    def save_pretrained(self, folder: Path) -> None:
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        copy_companions(self.source, folder)


def save_low_bit(
    self: Any,
    save_directory: str | os.PathLike[str],
    push_to_hub: bool = False,
    *,
    max_shard_size: int | str | None = None,
    is_main_process: bool = True,
    safe_serialization: bool = True,
    **kwargs: Any,
) -> None:
    """Saves the quantized model `self` with its tokenizer. It is also that model's `save_pretrained`."""
    if getattr(self, "quantization_method", None) != METHOD:
        raise ValueError("The model is not quantized by optimum-inc: call convert_to_quantized_model first.")
    if self._hf_peft_config_loaded:  # After `add_adapter` or `load_adapter`, Transformers saves the adapter alone.
        options = {"is_main_process": is_main_process, "push_to_hub": push_to_hub}
        return type(self).save_pretrained(self, save_directory, **options, **kwargs)
    upload = Upload.take(kwargs, Path(save_directory).resolve().name) if push_to_hub else None
    refused = [name for name, value in kwargs.items() if value is not None]
    refused += ["safe_serialization=False"] * (not safe_serialization)
    if refused:
        raise ValueError(f"Saving a quantized model does not support {', '.join(refused)}.")
    if is_main_process and upload:
        upload.push(partial(_write, self, max_shard_size), save_directory)
    elif is_main_process:
        _write(self, max_shard_size, save_directory)


def push_to_hub(model: Any, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """Transformers' own would put an empty card in the place of ours."""
    if model._hf_peft_config_loaded:
        return type(model).push_to_hub(model, repo_id, **options)
    return Upload(repo_id, **options).push(partial(_write, model, max_shard_size))


def _write(model: Any, max_shard_size: int | str | None, folder: str | os.PathLike[str]) -> None:
    if has_adapters(model):
        raise ValueError("The model holds adapters: save its PeftModel for them alone, or call merge_and_unload first.")
    quantizer, config = model.hf_quantizer, model.quantization_config
    tokenizer = quantizer.find_tokenizer() if quantizer.find_tokenizer else quantizer.tokenizer
    shard_size = max_shard_size or (LAYER_WISE_SHARD if getattr(config, "use_layer_wise", False) else USUAL_SHARD)
    preprocessors = Preprocessors(tokenizer, quantizer.source)
    card = card_notes(model, quantizer.source) | (quantizer.notes or {})
    write_folder(model, folder, config.to_dict(), model.quantization_report, preprocessors, shard_size, card)


def card_notes(model: Any, source: str) -> dict[str, Any]:
    """What a model's card says that its files don't."""
    loader = getattr(loader_of(model), "__name__", None) or model._auto_class or type(model).__name__
    has_own_code, tags = bool(model._auto_class), list(model.model_tags or ())
    return {"origin": find_origin(source), "loader": loader, "has_own_code": has_own_code, "tags": tags}
