"""Writing a GGUF file: one tensor at a time, beside its target, whose place it then takes."""

import os
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from tqdm.auto import tqdm

from ...atomic import check_room, replacing_file
from ...weight import QuantizedWeight
from .encoding import encode_floats, encode_quantized
from .header import Header
from .tensors import as_llama_cpp_takes, gguf_name, parameters_of

# Where llama.cpp's name for a file of mostly one type is not that type's.
FILE_TYPES = {"F32": "ALL_F32", "Q3_K": "MOSTLY_Q3_K_S", "Q4_K": "MOSTLY_Q4_K_S", "Q5_K": "MOSTLY_Q5_K_S"}


class Written(NamedTuple):
    """One tensor."""

    name: str
    held_as: str  # In the model.
    type: str
    change: str | None
    error: float


def check_file(path: str | os.PathLike[str], needed_bytes: int = 0) -> Path:
    """Raises if writing there would fail, or would replace anything but a GGUF file. Returns the real path."""
    target = Path(path).expanduser().resolve()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"The output {path} is a folder: give a file, such as model.gguf.")
    if target.exists() and not (target.is_file() and _first_bytes(target) in (b"", b"GGUF")):
        raise FileExistsError(f"{path} is not a GGUF file, so it is not replaced: give a new name.")
    check_room(path, target.parent, needed_bytes)
    return target


def write_gguf(model: Any, header: Header, path: str | os.PathLike[str]) -> list[Written]:
    """It uses `header` up."""
    target, writer, family, config = check_file(path), header.writer, header.family, header.config
    parameters = [(name, gguf_name(family, config, name), value) for name, value in parameters_of(model, family)]
    written = []
    with replacing_file(target) as staged, tempfile.TemporaryFile(dir=staged.parent) as tensors:
        # The header comes first, and gives each tensor's type. Until all are known, their bytes wait on this disk.
        writer.temp_file = tensors  # type: ignore[assignment]
        if header.rotary_divisors is not None:
            _add(writer, "rope_freqs.weight", header.rotary_divisors)
        for name, stored_name, parameter in tqdm(parameters, desc="Writing", unit="tensor", leave=False):
            try:
                written.append(_add(writer, stored_name, as_llama_cpp_takes(name, parameter, family, config)))
            except ValueError as error:
                raise ValueError(f"{name} can't be written: {error}") from error
        commonest = Counter(each.type for each in written if each.name.endswith("ffn_up.weight")).most_common(1)[0][0]
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        finish(writer, staged)
        check_file(path)
    return written


def finish(writer: gguf.GGUFWriter, path: Path) -> None:
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add(writer: gguf.GGUFWriter, name: str, values: torch.Tensor | QuantizedWeight) -> Written:
    if isinstance(values, QuantizedWeight):
        held_as, encoded = str(values.scheme), encode_quantized(values)
    else:
        held_as, encoded = "float", encode_floats(values)
    writer.add_tensor(name, encoded.data.numpy(), raw_dtype=encoded.type)
    return Written(name, held_as, encoded.type.name, encoded.change, encoded.error)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)
