"""`optimum-cli inc export`"""

import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from ..data.tokenizer import require_tokenizer
from ..loading.load import load_model
from ..model_files import Source
from ..nn.tensor import MatrixTensor
from .models import config_of, language_model_class, source_of, weight_bytes


def run(args: Namespace) -> None:
    if args.format.lower() != "gguf":
        raise ValueError(f"--format {args.format} is not supported: use gguf.")
    if find_spec("gguf") is None:
        raise ImportError("Writing GGUF needs the gguf package: pip install gguf")
    from ..checkpoint.gguf.families import family_of
    from ..checkpoint.gguf.header import Header
    from ..checkpoint.gguf.writer import check_file, write_gguf

    config = config_of(source := source_of(args, args.model))
    check_file(args.output, 2 * weight_bytes(source))  # The tensors lie there twice for a moment.
    with _refusing(args.model):
        family_of(config)
    model_class, tokenizer = language_model_class(source), require_tokenizer(source.name, **source.options)
    with _refusing(args.model):
        header = Header(config, tokenizer, _generation_config(source, config))
    model = load_model(source.name, model_class, **source.options)
    with _refusing(args.model):
        written = write_gguf(model, header, args.output)

    print(*_summary(written), *header.notes, sep="\n")
    if _rounds_whole_rows(model):
        print("llama.cpp rounds activations its own way, in blocks: this model's int8 rounding is not carried over.")
    print(f"Wrote {args.output}: {check_file(args.output).stat().st_size / 1e6:,.1f} MB.")
    print(f"Run it: llama-cli -m {shlex.quote(args.output)}")


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} can't be written as GGUF: {error}.") from error


def _generation_config(source: Source, config: Any) -> GenerationConfig:
    own = source.find(GENERATION_CONFIG_NAME)
    return GenerationConfig.from_pretrained(own.parent) if own else GenerationConfig.from_model_config(config)


def _summary(written: list[Any]) -> list[str]:
    alike = defaultdict(list)
    for tensor in written:
        alike[tensor.held_as, tensor.type, tensor.change].append(tensor)
    lines = []
    for (held_as, kind, change), tensors in alike.items():
        subject = ", ".join(tensor.name for tensor in tensors) if len(tensors) <= 2 else f"{len(tensors)} tensors"
        outcome = f"changed by up to {max(tensor.error for tensor in tensors):.3%}: {change}" if change else "exact"
        lines.append(f"{subject} ({held_as}): {kind}, {outcome}")
    return lines


def _rounds_whole_rows(model: Any) -> bool:
    weights = (weight for weight in model.parameters() if isinstance(weight, MatrixTensor))
    return any(weight.matrices[0].rounding.is_whole for weight in weights)  # type: ignore[attr-defined]
