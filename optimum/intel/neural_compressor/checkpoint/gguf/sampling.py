"""The defaults of generation_config.json, under the keys that llama.cpp reads them from."""

from typing import Any

import gguf

# By their names in generation_config.json: the end of the key `general.sampling.*`, and its type.
KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    # Transformers does not know these, but llama.cpp's converter reads them from the same file.
    "sequence": ("sequence", str),
    **{name: (name, int) for name in ("penalty_last_n", "mirostat")},
    **{
        name: (name, float)
        for name in ("penalty_repeat", "xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")
    },
}
VALUE_TYPES = {float: gguf.GGUFValueType.FLOAT32, int: gguf.GGUFValueType.INT32, str: gguf.GGUFValueType.STRING}
# These change which token comes next, unless they have this value, and the format has no key for them.
WITHOUT_KEY: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("top_h", "penalty_alpha", "forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
}


def describe_sampling(writer: gguf.GGUFWriter, generation: Any) -> list[str]:
    """What `generation` leaves unsaid is left to llama.cpp. Returns notes on what the file can't hold."""
    given = {name: value for name in (*KEYS, *WITHOUT_KEY) if (value := getattr(generation, name, None)) is not None}
    if generation.do_sample is False:
        given["temperature"] = 0.0  # llama.cpp then takes the likeliest token.
    values = {key: _checked(name, given[name], kind) for name, (key, kind) in KEYS.items() if name in given}
    for key, value in values.items():
        writer.add_key_value(f"general.sampling.{key}", value, VALUE_TYPES[type(value)])
    lost = [name for name, neutral in WITHOUT_KEY.items() if given.get(name) not in (None, [], neutral)]
    return [f"GGUF has no place for these defaults of generation_config.json: {', '.join(lost)}."] if lost else []


def _checked(name: str, value: Any, kind: type) -> Any:
    is_number = type(value) in (int, float) and abs(value) < 2**31
    if not (isinstance(value, str) if kind is str else is_number and kind(value) == value):
        wanted = {str: "text", int: "a whole number", float: "a number"}[kind]
        raise ValueError(f"its generation_config.json has {name}={value!r}, which must be {wanted}")
    return kind(value)
