"""Loads float and quantized models of any class, and quantizes while loading."""

import copy
import logging
import os
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..atomic import recover
from ..checkpoint.checksums import Verification
from ..checkpoint.foreign.formats import CONFIG_KEYS, PER_LAYER_FILE, Description, description_beside, description_in
from ..checkpoint.limits import check_settings, check_size
from ..checkpoint.ownership import ADAPTER_CONFIG
from ..checkpoint.pickles import RECIPE_KEY, mentions
from ..checkpoint.weight_files import USUAL_NAMES, WeightFile, find_weight_file, is_optional
from ..configuration.imported import IMPORT_OPTIONS
from ..configuration.inc_config import INCConfig
from ..configuration.recipe import Method
from ..configuration.weight_only import INCWeightQuantizationConfig
from ..conversion.configs import check_config, on_device
from ..conversion.errors import check_float_config
from ..conversion.journal import scratch_folder
from ..conversion.stored import ON_DISK, is_memory_short, read_on_demand
from ..conversion.team import current_team
from ..data.tokenizer import find_tokenizer
from ..integrations.hf_quantizer import quantize_in_place
from ..integrations.peft.fit import check_fits
from ..kernels.backends import staging
from ..kernels.devices import CPU
from ..model_files import Source, download_options, find_file
from ..nn.placement import Placement, place
from ..notices import say_once
from .adapter import add_saved_adapter, find_base
from .architecture import architecture_for, blaming_config, build_empty, check_head, pooler_options
from .foreign import find_foreign_weights, import_model
from .optimum_intel_1 import load_old

HUB_OPTIONS = ("token", "revision", "force_download", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
# What to do with a folder that has one of these files in the place of config.json.
WITHOUT_CONFIG = {
    PER_LAYER_FILE: " Neural Compressor saves none: copy in that of the float model.",
    ADAPTER_CONFIG: " It is an adapter: merge it into its base with peft's merge_and_unload, and save that.",
}


def load_model(
    name: str | os.PathLike[str],
    model_class: Any,
    config: Any = None,
    quantization_config: Any = None,
    file_name: str | None = None,
    **kwargs: Any,
) -> Any:
    """With `model_class` None, the class that saved the model."""
    name = os.path.expanduser(name)
    placement = Placement.read(kwargs.pop("device_map", None), kwargs.pop("max_memory", None))
    hub_options = hub_options_of(kwargs)
    if base := find_base(name, hub_options):
        check_fits(name, quantization_config and check_config(quantization_config))
        kwargs = {key: value for key, value in kwargs.items() if key not in ("revision", "subfolder")}
        model = load_model(base, model_class, config, quantization_config, file_name, **kwargs)
        return place(add_saved_adapter(model, name, hub_options), placement)
    if isinstance(config, transformers.PretrainedConfig):
        kwargs["config"] = config
    elif config is not None:
        config = kwargs["config"] = read_config(config, **hub_options)
    else:
        config = read_config(name, **hub_options)
    model_class = model_class or saved_class(config, Source.given(name, kwargs))
    architecture = architecture_for(model_class, config, kwargs.get("trust_remote_code"))

    stored = getattr(config, "quantization_config", None)
    if quantization_config is not None:
        quantization_config = on_device(quantization_config, placement.first_gpu if placement else CPU)
        check_float_config(config)
        if architecture:
            build_empty(architecture, config)
        if isinstance(quantization_config, INCWeightQuantizationConfig):
            _plan_memory(name, model_class, config, quantization_config, hub_options)

    foreign = description_in(config)
    file = None if foreign else _find_weights(name, config, file_name, kwargs)
    if file:
        file.check_index()
    if stored is None and not foreign:
        foreign = description_beside(name, file, hub_options)
    if foreign:
        _check_float(name, quantization_config is not None)
        with staging(placement is not None), blaming_config(architecture, config):
            model = _load_foreign(name, foreign, model_class, config, file_name, **kwargs)
        return place(model, placement)
    if given := [option for option in IMPORT_OPTIONS if option in kwargs]:
        raise ValueError(f"{given[0]} is for a model that another tool quantized: put it in the quantization_config.")
    if file and architecture:
        check_head(name, architecture, config, file)
    is_pickle = file is not None and file.path.suffix not in (".safetensors", ".json")
    is_old_int8 = file is not None and is_pickle and (config.dtype == torch.int8 or mentions(file.path, RECIPE_KEY))
    if quantization_config is not None:
        _check_float(name, is_old_int8)
        Verification(file.shards() if file else ()).finish()
    if file and file.path.name not in USUAL_NAMES and not is_pickle:
        kwargs["config"] = copy.deepcopy(config)
        kwargs["config"].transformers_weights = file_name

    if file and (is_old_int8 or (is_pickle and file.path.name != WEIGHTS_NAME)):
        model = _load_pickle(name, architecture or model_class, config, file, **kwargs)
        if quantization_config is not None:
            model = quantize_in_place(model, quantization_config, dtype=torch.float32)
    elif quantization_config is not None:
        model = _load_and_quantize(name, model_class, quantization_config, **kwargs)
    elif stored is None:
        verification = Verification(file.shards() if file else ())  # The trainer's float models have checksums too.
        with blaming_config(architecture, config):
            model = _load_whole(name, model_class, **kwargs)
        verification.finish()
    else:
        with staging(placement is not None), blaming_config(architecture, config):
            model = model_class.from_pretrained(name, **pooler_options(architecture, file) | kwargs)
    model.model_save_dir = file.path.parent if file and quantization_config is None else None
    if getattr(model, "inc_config", None) is None or is_old_int8:
        _read_summary(model, name, hub_options)
    return place(model, placement)


def _check_float(name: str, is_quantized: bool) -> None:
    if is_quantized:
        raise ValueError(f"{name} is already quantized: start from the float model.")


def _read_summary(model: Any, name: str, hub_options: dict[str, Any]) -> None:
    """A float model has one too, if it was pruned or distilled."""
    if path := find_file(name, INCConfig.CONFIG_NAME, **hub_options):
        model.inc_config = INCConfig.from_pretrained(path)


def hub_options_of(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {option: kwargs[option] for option in HUB_OPTIONS if kwargs.get(option) is not None}


def _find_weights(name: str, config: Any, file_name: str | None, kwargs: dict[str, Any]) -> WeightFile | None:
    """None if the user or the config tells Transformers to look elsewhere."""
    hub_options = hub_options_of(kwargs)
    if file_name in (None, WEIGHTS_NAME, SAFE_WEIGHTS_NAME):
        if config.dtype == torch.int8:  # The float model that it was made from may lie beside it.
            return find_weight_file(name, (WEIGHTS_NAME, *USUAL_NAMES), **hub_options)
        elsewhere = kwargs.get("variant") or kwargs.get("gguf_file") or kwargs.get("use_safetensors") is not None
        if elsewhere or getattr(config, "transformers_weights", None):
            return None
        return find_weight_file(name, **hub_options)
    if file := find_weight_file(name, (file_name,), **hub_options):
        return file
    raise ValueError(
        f"file_name={file_name!r} is not in {name}. Leave it out to find the weights by their usual names."
    )


def _apply_to_config(config: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A copy with the options that are its own, and the options that are left for the model."""
    config = copy.deepcopy(config)
    options = {key: value for key, value in kwargs.items() if key not in (*HUB_OPTIONS, "config")}
    for key in [key for key in options if hasattr(config, key) and key not in ("dtype", "torch_dtype")]:
        setattr(config, key, options.pop(key))
    return config, options


def _load_foreign(
    name: str, foreign: Description, model_class: Any, config: Any, file_name: str | None, /, **kwargs: Any
) -> Any:
    hub_options, (config, options) = hub_options_of(kwargs), _apply_to_config(config, kwargs)
    architecture = architecture_for(model_class, config, kwargs.get("trust_remote_code"))
    file = find_foreign_weights(name, foreign, file_name, options, hub_options)
    for key in CONFIG_KEYS:
        for part in (config, config.get_text_config()):
            vars(part).pop(key, None)
    with blaming_config(architecture, config):
        empty = _empty_model(model_class, config, trust_remote_code=hub_options.get("trust_remote_code", False))
    check_head(name, type(empty), config, file)
    own = {key: options.pop(key) for key in (*IMPORT_OPTIONS, "dtype", "torch_dtype") if key in options}
    build = partial(_load_whole, name, type(empty), **pooler_options(type(empty), file) | options)
    return import_model(name, foreign, file, empty, build, hub_options, **own)


def _load_pickle(name: str, model_class: Any, config: Any, file: WeightFile, /, **kwargs: Any) -> Any:
    hub_options, (config, options) = hub_options_of(kwargs), _apply_to_config(config, kwargs)
    if hasattr(model_class, "_model_mapping"):
        raise ValueError(f"{file.path.name} of {name} can't be loaded into a model that brings its own code.")

    def build(**given: Any) -> Any:
        empty = build_empty(model_class, given["config"])
        try:
            check_size(empty, sum(tensor.numel() for tensor in given["state_dict"].values()), set())
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}.") from None
        return _load_whole(name, model_class, **given | options)

    return load_old(name, file.path, config, build, hub_options)


def _plan_memory(
    name: str, model_class: Any, config: Any, wanted: INCWeightQuantizationConfig, hub_options: dict[str, Any]
) -> None:
    recipe = wanted.recipe()
    if recipe.layer_wise is None and _is_too_large(model_class, config, hub_options):
        if recipe.method == Method.BEST:
            raise ValueError(
                f"{name} is too large for the free memory, and the method best can't work layer by layer. "
                "Use the method gptq, or use_layer_wise=False (--no-layer-wise) to try all the same."
            )
        say_once(f"{name} is quantized layer by layer from its files, because memory is short.")
        wanted.use_layer_wise = True


def _load_and_quantize(name: str, model_class: Any, wanted: Any, **kwargs: Any) -> Any:
    has_tokenizer = getattr(wanted, "tokenizer", None) is not None
    tokenizer = None if has_tokenizer else find_tokenizer(name, **hub_options_of(kwargs))
    # The weights load in the type that they are stored in. What stays float then becomes float32, unless the user
    # chose: most CPUs are slow in anything else.
    dtype = None if kwargs.get("dtype") or kwargs.get("torch_dtype") else torch.float32
    if not getattr(wanted, "use_layer_wise", None):
        return quantize_in_place(_load_whole(name, model_class, **kwargs), wanted, tokenizer, dtype)
    with scratch_folder(wanted.recipe().work_dir) as scratch:
        model = load_on_disk(name, model_class, scratch, **kwargs)
        return quantize_in_place(model, wanted, tokenizer, dtype)


def load_on_disk(name: str, model_class: Any, scratch: str, **kwargs: Any) -> Any:
    """The model's matrices stay in their files. `scratch` takes those that Transformers must convert."""
    # It would warn that they are not in memory.
    (logger := logging.getLogger("accelerate.big_modeling")).addFilter(quiet := lambda record: False)
    try:
        model = _load_whole(name, model_class, **kwargs | {"device_map": dict(ON_DISK), "offload_folder": scratch})
    finally:
        logger.removeFilter(quiet)
    read_on_demand(model)
    return model


def count_parameters(model_class: Any, config: Any, **options: Any) -> int:
    return _empty_model(model_class, config, **options).num_parameters()


def _empty_model(model_class: Any, config: Any, **options: Any) -> Any:
    with torch.device("meta"):
        is_auto = hasattr(model_class, "from_config")
        config = copy.deepcopy(config)
        return model_class.from_config(config, **options) if is_auto else model_class(config)


def _is_too_large(model_class: Any, config: Any, hub_options: dict[str, Any]) -> bool:
    trust = {"trust_remote_code": hub_options.get("trust_remote_code", False)}
    is_short = is_memory_short(count_parameters(model_class, config, **trust), config.dtype)
    return current_team().total(is_short) > 0  # All ranks must work alike.


def read_config(name: str | os.PathLike[str], **hub_options: Any) -> Any:
    if (folder := Source.given(name, hub_options).folder) and not (folder / "config.json").exists():
        recover(folder)
    try:
        check_settings(transformers.PretrainedConfig.get_config_dict(name, **download_options(hub_options))[0])
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False} | hub_options)
    except Exception as error:  # Each version of huggingface_hub has errors of its own.
        cause = " ".join(str(error).split())
        if not os.path.isdir(name):
            raise OSError(
                f"{name} is not a folder, and no model of that name could be loaded from the Hub: {cause}"
            ) from error
        if not os.path.exists(os.path.join(name, hub_options.get("subfolder", ""), "config.json")):
            cure = "".join(cure for file, cure in WITHOUT_CONFIG.items() if os.path.exists(os.path.join(name, file)))
            raise FileNotFoundError(f"{name} holds no model: it has no config.json.{cure}") from error
        raise ValueError(f"The config.json of {name} can't be read: {cause}") from error


def saved_class(config: Any, source: Source | None = None) -> Any:
    """A class of the model's own code is taken only from a `source` that is trusted."""
    for architecture in config.architectures or ():
        for auto_class, reference in (getattr(config, "auto_map", None) or {}).items():
            if source and source.trust_remote_code and str(reference).endswith(f".{architecture}"):
                own: Any = get_class_from_dynamic_module(reference, source.name, **source.options)
                own.register_for_auto_class(auto_class)
                return own
        if model_class := getattr(transformers, architecture, None):
            return model_class
    raise ValueError(f"The task of {config.name_or_path} is not in its config.json: give it with --task.")


def _load_whole(name: str, model_class: Any, **kwargs: Any) -> Any:
    allows_other_sizes = kwargs.pop("ignore_mismatched_sizes", False)
    try:
        model, found = model_class.from_pretrained(
            None if "state_dict" in kwargs else name, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs
        )
    except SafetensorError as error:
        raise ValueError(f"{name} is damaged: its weights can't be read ({error}).") from error
    if found["mismatched_keys"] and not allows_other_sizes:
        key, stored, expected = min(found["mismatched_keys"])
        raise ValueError(f"{name} is damaged: {key} is {list(stored)}, but config.json makes it {list(expected)}.")
    if missing := sorted(key for key in found["missing_keys"] if not is_optional(key)):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}: "
            "it is damaged, or made for another task."
        )
    return model
