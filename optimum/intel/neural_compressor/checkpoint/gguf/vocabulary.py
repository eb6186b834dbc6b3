"""A tokenizer as llama.cpp takes it: byte-level BPE, or SentencePiece's BPE with bytes to fall back on.

It is read from the tokenizer that Transformers has built, which may differ from the files that it was built from.
"""

import json
from typing import Any

import gguf
from gguf import TokenType

from .splitting import splitting_name

SPACE = "\u2581"
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp insists on a merge. This one never applies: no byte is spelled so.
IDLE_MERGE = f"{SPACE} {SPACE}"


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, size: int, stop_ids: list[int]) -> list[str]:
    """`size` is the number of the embedding's rows. Returns what llama.cpp will do otherwise."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} has no tokenizer.json")
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = parts["model"], parts["added_tokens"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(f"its tokenizer is {model['type']}, and only byte-level and SentencePiece's BPE are written")
    if (count := max(model["vocab"].values()) + 1) > size:
        raise ValueError(f"its tokenizer has {count:,} tokens, and its embedding only {size:,}")

    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in model["vocab"].items():
        tokens[index], types[index] = text, TokenType.NORMAL
    for token in added:
        if token["id"] < size:
            tokens[token["id"]] = token["content"]
            types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED

    splits, changes = _steps(parts["pre_tokenizer"], "pretokenizers"), _steps(parts["normalizer"], "normalizers")
    if any(step["type"] == "ByteLevel" for step in splits):
        notes = _describe_byte_level(writer, model, splits, changes)
    else:
        notes = _describe_pieces(writer, model, [*changes, *splits], tokens, types)
    if len(set(tokens)) < size:
        raise ValueError("two tokens of its tokenizer have the same text")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _describe_roles(writer, tokenizer, size, stop_ids)

    if templates := tokenizer.chat_template:
        is_one = isinstance(templates, str)
        writer.add_chat_template(templates if is_one else [{"name": n, "template": t} for n, t in templates.items()])
    if beyond := [token["content"] for token in added if token["id"] >= size]:
        notes.append(f"Tokens with no row in the embedding are left out: {len(beyond)}, such as {beyond[0]!r}.")
    if picky := [token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]]:
        notes.append(f"llama.cpp ignores the lstrip, rstrip and single_word of tokens such as {picky[0]!r}.")
    return notes


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return [step for inner in part[key] for step in _steps(inner, key)] if part["type"] == "Sequence" else [part]


def _describe_byte_level(
    writer: gguf.GGUFWriter, model: dict[str, Any], splits: list[dict[str, Any]], changes: list[dict[str, Any]]
) -> list[str]:
    if others := [step["type"] for step in changes if step["type"] != "NFC"]:
        raise ValueError(f"llama.cpp has no counterpart of its tokenizer's normalizer {others[0]}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting_name(splits, model["ignore_merges"]))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [IDLE_MERGE])
    return ["llama.cpp does not compose accents as this tokenizer does: give it text in Unicode's NFC."] * bool(changes)


def _describe_pieces(
    writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[Any], tokens: list[str], types: list[TokenType]
) -> list[str]:
    """Also corrects `tokens` and `types`."""
    if not (model["byte_fallback"] and model["vocab"].keys() >= BYTE_TOKENS):
        raise ValueError("its tokenizer is not byte-level, and has no token for each byte to fall back on")
    # llama.cpp merges the pair that makes the token of the highest score.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    for index, token in enumerate(tokens):
        if token in BYTE_TOKENS:
            types[index] = TokenType.BYTE
        elif types[index] == TokenType.USER_DEFINED and SPACE in token:
            # llama.cpp finds and prints such a token as it is spelled. Gemma's runs of spaces come from merges.
            if token in ranks:
                types[index] = TokenType.NORMAL
            else:
                tokens[index] = token.replace(SPACE, " ")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    prefix = _space_prefix(steps)
    writer.add_add_space_prefix(prefix is not None)
    return [f"llama.cpp puts a space before {prefix}, where this tokenizer puts none."] if prefix else []


def _space_prefix(steps: list[dict[str, Any]]) -> str | None:
    """None if no space is put before text. Else the texts that llama.cpp alone puts one before, or ""."""
    prefix, marks_spaces = None, False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefix = ""
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": scheme}:
                marks_spaces = True
                if scheme != "never" and prefix is None:
                    prefix = "text that starts with one" + " or follows a special token" * (scheme == "first")
            case _:
                raise ValueError(f"llama.cpp has no counterpart of its tokenizer's step {json.dumps(step)}")
    if not marks_spaces:
        raise ValueError(f"its tokenizer is not byte-level, and does not spell a space as {SPACE}")
    return prefix


def _describe_roles(writer: gguf.GGUFWriter, tokenizer: Any, size: int, stop_ids: list[int]) -> None:
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    stops = [token for token in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if token is not None]
    if not stops:
        raise ValueError("neither its tokenizer nor its config has a token that ends a text")
    # llama.cpp would otherwise make one up.
    first = stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    frames = {(a, b): [first] * a + bare + stops[:1] * b for a in (False, True) for b in (False, True)}
    if (frame := next((frame for frame, ids in frames.items() if ids == whole), None)) is None:
        raise ValueError("its tokenizer puts other tokens around a text than the first and the last")
    writer.add_add_bos_token(frame[0])
    writer.add_add_eos_token(frame[1])
    roles = {
        writer.add_bos_token_id: first,
        writer.add_unk_token_id: tokenizer.unk_token_id,
        writer.add_pad_token_id: tokenizer.pad_token_id,
        # It stops at any of these three, and at tokens whose usual spellings it knows.
        **dict(zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False)),
    }
    for add, token in roles.items():
        if token is not None and 0 <= token < size:
            add(token)
