"""Tiny models of each family, and tokenizers of each kind, for export."""

import json
from argparse import Namespace

import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.checkpoint.gguf.splitting import LLAMA3, TEKKEN
from optimum.intel.neural_compressor.cli import export
from tests.tiny import tiny_config, tiny_model, tiny_tokenizer

GEMMA = {"query_pre_attn_scalar": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
GEMMA3_ROPE = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": LINEAR}
GEMMA3_BLOCKS = {"num_hidden_layers": 7, "layer_types": None, "rope_parameters": GEMMA3_ROPE}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama, llama3 rope": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "llama, linear rope": ("llama", {"rope_parameters": LINEAR}),
    "llama, yarn": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "mistral": ("mistral", {"sliding_window": 100}),
    "qwen2": ("qwen2", {}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN, "head_dim": 32}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | GEMMA3_BLOCKS),
    "gemma3, another period": ("gemma3_text", GEMMA),
}
AWKWARD = [
    "Hello, world! It's 12345678 o'clock; I'LL pay $1,000.50 or  42.",
    "def f(x):\r\n\treturn   x**2 // path/to/file\n\n\n        indented    \n",
    "naïve Äpfel, 日本語のテキスト, Привет, مرحبا, ٣٤٥ ½ 🦙👩\u200d🚀 \u00a0\x01",
    "camelCase HTTPServer snake_case ... ?! '' \" \\n",
    "<s>user<think>a</s><think>b<s>",
]
SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
TOKENS = 560


@torch.no_grad()
def float_model(model_type, **sizes):
    model = tiny_model(model_type, **sizes)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # Or norms could change places unseen.
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def with_vision():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config("gemma3_text", **GEMMA).to_dict()
    sizes = {"vision_config": vision | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
    return float_model("gemma3", text_config=text, **sizes)


def saved(model, folder, tokenizer=None, **options):
    """Quantized with `options`, if there are any."""
    if options:
        convert_to_quantized_model(model, INCWeightQuantizationConfig(**options))
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def exported(folder, file=None):
    file = file or folder / "model.gguf"
    export.run(Namespace(model=str(folder), output=str(file), format="gguf", revision=None, trust_remote_code=False))
    return file


def _trained(pre_tokenizer, alphabet, extra=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    options = {"initial_alphabet": alphabet, "special_tokens": [*SPECIALS.values(), *extra], "show_progress": False}
    core.train_from_iterator(
        [*AWKWARD[:2], AWKWARD[3], AWKWARD[2][:20]], trainers.BpeTrainer(vocab_size=480, **options)
    )
    model = json.loads(core.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _byte_parts():
    # Trained with no splitting, it has merges across every border that a wrong splitting would leave out.
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _trained(whole, pre_tokenizers.ByteLevel.alphabet())


def _piece_parts():
    pieces = pre_tokenizers.Metaspace(split=False)
    return _trained(pieces, [], ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))])


def byte_level(*splits, use_regex=False, ignore_merges=False, adds="$A"):
    core = Tokenizer(models.BPE(**_byte_parts(), ignore_merges=ignore_merges))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    core.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIALS)


def _prepending():
    core = Tokenizer(models.BPE(**_piece_parts(), unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIALS)


def _gemma():
    tokenizer = GemmaTokenizer(**_piece_parts(), **SPECIALS, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    return tokenizer


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


# Each with the family that uses it.
TOKENIZERS = {
    "gpt-2": ("llama", lambda: byte_level(use_regex=True, adds="<s> $A </s>")),
    "smollm": ("llama", lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True)),
    "dbrx": ("llama", lambda: byte_level(split(LLAMA3))),
    "llama-bpe": ("llama", lambda: byte_level(split(LLAMA3), ignore_merges=True, adds="<s> $A")),
    "tekken": ("llama", lambda: byte_level(split(TEKKEN), ignore_merges=True)),
    "qwen2": ("qwen2", lambda: Qwen2Tokenizer(**_byte_parts(), pad_token="<pad>", eos_token="</s>", unk_token=None)),
    "llama pieces": ("llama", lambda: LlamaTokenizer(**_piece_parts(), **SPECIALS, add_bos_token=True)),
    "prepending pieces": ("llama", _prepending),
    "gemma pieces": ("gemma", _gemma),
}


def tokenizer_folder(kind, folder):
    model_type, make = TOKENIZERS[kind]
    tokenizer = make()
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return saved(float_model(model_type, vocab_size=TOKENS, num_hidden_layers=1), folder, tokenizer)
