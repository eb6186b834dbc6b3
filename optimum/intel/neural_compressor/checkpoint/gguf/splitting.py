"""llama.cpp's names for the ways in which a byte-level tokenizer splits text before it merges."""

from typing import Any

DIGITS, GPT2 = "each digit", "as GPT-2"
_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _SPACES])
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = "|".join([f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES])

# By the splits in their order, and by whether a word that is a token is taken whole, without merging.
NAMES = {
    ((GPT2,), False): "gpt-2",
    ((DIGITS, GPT2), False): "smollm",
    ((QWEN2,), False): "qwen2",
    ((LLAMA3,), False): "dbrx",
    ((LLAMA3,), True): "llama-bpe",
    ((TEKKEN,), True): "tekken",
}


def splitting_name(steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    """`steps` are the pre-tokenizers of tokenizer.json."""
    splits = tuple(split for step in steps if (split := _split(step)))
    if (splits, ignore_merges) not in NAMES:
        raise ValueError(
            f"its tokenizer splits text in none of the ways that are written ({', '.join(NAMES.values())}), "
            f"but by {' and '.join(splits) or 'nothing'}, with ignore_merges={ignore_merges}"
        )
    return NAMES[splits, ignore_merges]


def _split(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2 if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return DIGITS
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return str(step)
