"""A tiny random model for each task, with its processor and inputs that fit it."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.tiny import tiny_config, tiny_model, token_ids

WORDS = "the a film is was good bad very not who wrote it anna in paris".split()  # noqa: SIM905
VIT = {"image_size": 16, "patch_size": 8}
WHISPER = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 32, "begin_suppress_tokens": None}
WHISPER |= {f"{side}_{name}": 4 for side in ("encoder", "decoder") for name in ("attention_heads",)}
WHISPER |= {"encoder_ffn_dim": 160, "decoder_ffn_dim": 160, "decoder_layers": 1}
WAV2VEC2 = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embeddings": 16}
WAV2VEC2 |= {"num_conv_pos_embedding_groups": 2, "vocab_size": 32}
# The end of the class's name, the architecture, and what its config needs.
TASKS = {
    "": ("bert", {}),
    "ForCausalLM": ("gpt2", {}),
    "ForSeq2SeqLM": ("t5", {"num_heads": 4, "decoder_start_token_id": 0}),
    "ForVision2Seq": ("vision-encoder-decoder", {}),
    "ForSequenceClassification": ("distilbert", {"hidden_dim": 160}),
    "ForTokenClassification": ("bert", {"num_labels": 5}),
    "ForQuestionAnswering": ("roberta", {}),
    "ForMaskedLM": ("bert", {}),
    "ForMultipleChoice": ("bert", {}),
    "ForImageClassification": ("vit", VIT | {"num_labels": 7}),
    "ForSpeechSeq2Seq": ("whisper", WHISPER),
    "ForCTC": ("wav2vec2", WAV2VEC2),
}


def task_model(task):
    model_type, sizes = TASKS[task]
    if task != "ForVision2Seq":
        return tiny_model(model_type, getattr(transformers, f"AutoModel{task}"), **sizes)
    encoder = tiny_model("vit", transformers.AutoModel, **VIT)
    decoder = tiny_model("gpt2", add_cross_attention=True)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tiny_config("vit", **VIT), decoder.config, decoder_start_token_id=1, pad_token_id=0
    )
    return transformers.VisionEncoderDecoderModel(config, encoder, decoder).eval()


def task_inputs(task, rows=4, seed=0):
    generator, ids = torch.Generator().manual_seed(seed), token_ids(rows, 12, seed)
    if task in ("ForImageClassification", "ForVision2Seq"):
        inputs = {"pixel_values": torch.randn(rows, 3, 16, 16, generator=generator)}
    elif task == "ForSpeechSeq2Seq":
        inputs = {"input_features": torch.randn(rows, 16, 100, generator=generator)}
    elif task == "ForCTC":
        inputs = {"input_values": torch.randn(rows, 400, generator=generator)}
    else:
        each = ids.view(rows, 2, -1) if task == "ForMultipleChoice" else ids
        inputs = {"input_ids": each, "attention_mask": torch.ones_like(each)}
    return inputs | ({"decoder_input_ids": ids} if task.endswith(("2Seq", "2SeqLM")) else {})


@torch.no_grad()
def outputs_of(model, task):
    return model(**task_inputs(task, seed=1))[0]


def word_tokenizer():
    """Like BERT's: it marks the start and the end, and gives offsets."""
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *WORDS]
    tokens += [f"w{index}" for index in range(len(tokens), tiny_config("bert").vocab_size)]
    core = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "unk", "mask")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def task_processors(task):
    if task in ("ForImageClassification", "ForVision2Seq"):
        images = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
        return [images, word_tokenizer()] if task == "ForVision2Seq" else [images]
    if task == "ForSpeechSeq2Seq":
        features = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", "<|startofprev|>", "<|notimestamps|>"]
        return [features, transformers.WhisperTokenizer({token: index for index, token in enumerate(tokens)}, [])]
    if task == "ForCTC":
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "vocab.json")).write_text(json.dumps({each: at for at, each in enumerate(letters)}))
            return [transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(str(file))]
    return [word_tokenizer()]


def save_task_model(task, folder):
    for part in (task_model(task), *task_processors(task)):
        part.save_pretrained(folder)
    return folder
