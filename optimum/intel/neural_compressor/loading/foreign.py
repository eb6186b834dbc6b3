"""Loads a folder that another tool quantized as one of our quantized models."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..checkpoint.foreign.formats import Description
from ..checkpoint.foreign.layer import Format
from ..checkpoint.foreign.reader import Contents, ForeignReader
from ..checkpoint.foreign.store import find_shards, open_store
from ..checkpoint.pickles import UnsupportedFile
from ..checkpoint.provenance import take_unused
from ..checkpoint.report import LayerRecord, Report
from ..checkpoint.weight_files import USUAL_NAMES, WeightFile, find_weight_file
from ..configuration.imported import ImportedConfig
from ..configuration.recipe import FLOAT_BITS
from ..configuration.values import FLOAT_NAMES, read_dtype_name
from ..conversion.embeddings import round_embeddings
from ..conversion.sites import Site, find_sites
from ..conversion.state import cast
from ..data.tokenizer import find_tokenizer
from ..integrations.hf_quantizer import finish_quantized
from ..nn.layers import find_holder, install, parameters_with_names, run_experts_one_by_one
from ..nn.tensor import MatrixTensor
from ..notices import say_once
from .assembly import Build, build_with_blanks, settle_ties


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedFile as error:
        raise ValueError(f"{name} can't be imported: {error}.") from error
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error


def find_foreign_weights(
    name: str, description: Description, file_name: str | None, options: dict[str, Any], hub_options: dict[str, Any]
) -> WeightFile:
    """Takes the `options` that are about files."""
    with _naming(name):
        description.check_method()  # Before anything large is downloaded.
    if refused := [key for key in ("variant", "gguf_file", "ignore_mismatched_sizes") if options.pop(key, None)]:
        raise ValueError(f"{refused[0]} is not supported for a model that another tool quantized.")
    is_safe = options.pop("use_safetensors", None)
    names = description.file_names() if file_name in (None, *USUAL_NAMES) else (str(file_name),)
    names = tuple(each for each in names if is_safe in (None, ".safetensors" in each))
    if file := find_weight_file(name, names, **hub_options):
        return file
    raise FileNotFoundError(f"{name} has no weights under the names {list(names)}: give theirs as file_name.")


def import_model(
    name: str,
    description: Description,
    file: WeightFile,
    empty: Any,
    build: Build,
    hub_options: dict[str, Any],
    dtype: Any = None,
    torch_dtype: Any = None,
    **options: Any,
) -> Any:
    """`empty` is the model on the meta device, and `options` are those of `ImportedConfig`."""
    wanted, shards = ImportedConfig("", **options), find_shards(name, file, hub_options)
    given = dtype or torch_dtype  # Most CPUs are slow in anything but float32.
    float_name = "fp32" if given in (None, "auto") else read_dtype_name("dtype", given)
    with _naming(name), ExitStack() as stack:
        store = open_store(shards, stack)
        stored_as = description.format(store)
        contents = ForeignReader(empty, store, stored_as, wanted.rounding).read()
    wanted.imported_from = stored_as.name
    if unused := ", ".join(contents.unused):
        say_once(f"{name} holds weights that {type(empty).__name__} does not use, and that it will not save: {unused}.")
    model = _assemble(name, empty, contents, build, hub_options)
    take_unused(model)  # They are named above.

    sites = find_sites(model)
    embeddings = [site for site in sites if _is_float_embedding(site)] if wanted.embedding_bits != FLOAT_BITS else []
    cast(model, torch.float32, keep={id(site.weight) for site in embeddings})
    records = round_embeddings(model, embeddings, wanted.rounding) if embeddings else {}
    if records:
        say_once("an imported model's float embeddings and head are rounded to 8 bits; embedding_bits=16 keeps them.")
    cast(model, FLOAT_NAMES.get(wanted.compute_dtype, FLOAT_NAMES[float_name]))

    stored_size = empty.config.dtype.itemsize if isinstance(empty.config.dtype, torch.dtype) else 4
    layers = [records.get(site) or _record(site, stored_as) for site in sites]
    report = Report(stored_size * sum(parameter.numel() for parameter in model.parameters()), layers)
    model = finish_quantized(model, wanted, report, find_tokenizer(name, **hub_options))
    model.model_save_dir = file.path.parent
    return model


def _assemble(name: str, empty: Any, contents: Contents, build: Build, hub_options: dict[str, Any]) -> Any:
    """Embeddings go round Transformers too, which would make a float32 copy. `contents` is left empty."""
    floats, weights = contents.floats, dict[str, torch.Tensor](contents.packed)
    for tied, source in empty.all_tied_weights_keys.items():
        if tied in floats and source in floats and torch.equal(floats[tied], floats[source]):
            del floats[tied]
    for site in filter(_is_float_embedding, find_sites(empty)):
        weights |= {key: floats.pop(key) for key in site.names if key in floats}
    config = copy.deepcopy(empty.config)
    config.dtype = torch.float32
    model = build_with_blanks(
        name, config, floats, {key: each.shape for key, each in weights.items()}, build, hub_options
    )
    own = {key: names for _, names in parameters_with_names(model) for key in names}
    for key, weight in weights.items():
        install(weight, [find_holder(model, each) for each in own[key] if each == key or each not in weights])
    settle_ties(model)
    run_experts_one_by_one(model)
    floats.clear()
    return model


def _is_float_embedding(site: Site) -> bool:
    return site.is_embedding and not site.why_float and not isinstance(site.weight, MatrixTensor)


def _record(site: Site, stored_as: Format) -> LayerRecord:
    if not isinstance(site.weight, MatrixTensor):
        return LayerRecord(site.name, note=site.why_float or "it was stored as float")
    matrix: Any = site.weight.matrices[0]
    scheme = f"{matrix.scheme}, act-order" if matrix.is_ordered else str(matrix.scheme)
    return LayerRecord(site.name, scheme, stored_as.name, stored_as.note)
