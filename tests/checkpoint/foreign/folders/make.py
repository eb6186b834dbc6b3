"""Makes the folders beside this file with the tools that they are named after: `python make.py TOOL [FOLDER ...]`.

Each holds some tokens, and the logits of a float32 model with the weights that the tool itself dequantized. Run it
without importing optimum-inc, in an environment for each tool:

gptqmodel          gptqmodel 7.6.0, with GPTQMODEL_CPU_WORKERS=2 on two cores
autoawq            autoawq 0.2.9, transformers 4.53.3
autoround          auto-round 0.16.1
compressor         llmcompressor 0.15.0, compressed-tensors 0.20.1
old_compressor     llmcompressor 0.4.1, compressed-tensors 0.9.2, transformers 4.49.0
neural_compressor  neural-compressor 3.10
intel              optimum-intel 1.27.0, neural-compressor 3.6, intel-extension-for-pytorch 2.8.0, transformers 4.53.3
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf
from datasets import Dataset
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.randint(3, 48, (24, 32), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in IDS.tolist()]
KEPT = ("config.json", "quantize_config.json", "qconfig.json", "model.safetensors", "quantized_weight.pt")


def save_float(folder, model_type="llama", **changes):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **SIZES | changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*(1, 0.3) if parameter.dim() == 1 and name.endswith("weight") else (0, 0.1))
        if name.endswith("o_proj.weight"):
            parameter.data[::5].abs_()  # Their zero point is 0, which version 1 of GPTQ has no code for.
    model.half().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(48)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return tokenizer


def float_twin(source, saved, weights):
    """The float model with what `saved` stores as floats, and the dequantized [outputs, inputs] `weights`."""
    model = hf.AutoModelForCausalLM.from_pretrained(source).float()
    state = model.state_dict()
    stored = {name: value for name, value in load_file(saved / "model.safetensors").items() if name in state}
    is_turned = model.config.model_type == "gpt2"
    weights = {f"{name}.weight": value.T if is_turned else value for name, value in weights.items()}
    assert weights and weights.keys() <= state.keys()
    model.load_state_dict(stored | weights, strict=False)
    return model


def by_identity(model):
    """What each packed layer makes of the identity, which is its weight."""
    weights = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight") or hasattr(layer, "_op_context"):
            dtype = layer.scales.dtype if hasattr(layer, "qweight") else torch.float32
            layer.bias = None if hasattr(layer, "qweight") else layer.bias
            inputs = getattr(layer, "in_features", None) or layer.infeatures
            ones = torch.eye(inputs, dtype=dtype)[None]
            weights[name] = (layer(ones).float() - layer(0 * ones).float())[0].T
    return weights


def gptqmodel(source, saved, tokenizer, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **options))
    model.quantize(ROWS, backend=BACKEND.TORCH)
    model.save(str(saved))
    loaded = GPTQModel.load(str(saved), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    layers = {name: layer for name, layer in loaded.named_modules() if hasattr(layer, "qweight")}
    return float_twin(source, saved, {name: layer.dequantize_weight().T for name, layer in layers.items()})


def autoawq(source, saved, tokenizer, **options):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    model.quantize(
        tokenizer, options, calib_data=IDS.tolist(), max_calib_samples=24, max_calib_seq_len=32, apply_clip=False
    )
    model.save_quantized(str(saved))
    layers = {name: layer for name, layer in model.model.named_modules() if hasattr(layer, "qweight")}
    weights = {
        name: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, layer.w_bit, layer.group_size).T
        for name, layer in layers.items()
    }
    return float_twin(source, saved, weights)


def autoround(source, saved, tokenizer, format="auto_round", **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    model = hf.AutoModelForCausalLM.from_pretrained(source)
    rounder = AutoRound(model, tokenizer, iters=2, dataset=list(IDS[:, None]), nsamples=8, seqlen=32, **options)
    rounder.quantize_and_save(str(saved), format=format)
    if not (saved / "config.json").exists():
        shutil.copytree(next(saved.rglob("config.json")).parent, saved, dirs_exist_ok=True)
    if "auto_awq" in (saved / "config.json").read_text():  # Its loader has no layer for these on a CPU.
        stored = load_file(saved / "model.safetensors")
        layers = [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]
        parts = {layer: [stored[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales")] for layer in layers}
        return float_twin(source, saved, {layer: dequantize_gemm(*parts[layer], 4, 32).T for layer in layers})
    return float_twin(source, saved, by_identity(hf.AutoModelForCausalLM.from_pretrained(saved, device_map="cpu")))


def compressor(source, saved, tokenizer, groups, modifier="QuantizationModifier", ignore=("lm_head",)):
    import llmcompressor.modifiers.quantization as modifiers

    try:
        from llmcompressor import oneshot
    except ImportError:
        from llmcompressor.transformers import oneshot

    model = hf.AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.float32)
    groups = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    recipe = getattr(modifiers, modifier)(config_groups=groups, ignore=list(ignore))
    data = {"dataset": Dataset.from_list(ROWS), "num_calibration_samples": 24, "max_seq_length": 32}
    oneshot(model=model, processor=tokenizer, recipe=recipe, output_dir=str(saved), **data)
    loaded = hf.AutoModelForCausalLM.from_pretrained(saved, torch_dtype=torch.float32)
    for layer in loaded.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_scheme.input_activations = None
    return loaded


def old_compressor(*arguments, **options):
    return compressor(*arguments, **options)


def intel(source, saved, tokenizer, method, **options):
    import neural_compressor.transformers as inc

    from optimum.intel import INCModelForCausalLM

    if method != "RtnConfig":
        texts = [" ".join(map(str, ids)) for ids in IDS.tolist()]
        Dataset.from_dict({"text": texts}).to_json(source / "text" / "train.jsonl")
        options |= {"tokenizer": tokenizer, "n_samples": 8, "seq_len": 16, "dataset": str(source / "text")}
        options |= {"batch_size": 1} if method == "GPTQConfig" else {}
    config = getattr(inc, method)(**options)
    loader = INCModelForCausalLM if method in ("RtnConfig", "GPTQConfig") else inc.AutoModelForCausalLM
    model = loader.from_pretrained(str(source), quantization_config=config)
    weights = by_identity(model)
    model.save_pretrained(str(saved))
    return float_twin(source, saved, weights)


def neural_compressor(source, saved, tokenizer, method, format, **options):
    import neural_compressor.torch.quantization as inc

    example = {"example_inputs": IDS[:1]} if method == "AWQConfig" else {}
    model = hf.AutoModelForCausalLM.from_pretrained(source).float()
    model = inc.prepare(model, getattr(inc, method)(**options), **example)
    for ids in IDS if method != "RTNConfig" else ():
        model(ids[None], use_cache=False)
    model = inc.convert(model)
    model.save(str(saved), format=format)
    if format == "default":
        shutil.copyfile(source / "config.json", saved / "config.json")
    weights = {name: layer.recover() for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    for name, layer in model.named_modules():
        if hasattr(layer, "input_scale"):
            weights[name] = weights.pop(f"{name}.linear").float() * layer.input_scale
    return float_twin(source, saved if format == "huggingface" else source, weights)


def grouped(bits, symmetric, **more):
    return {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 32} | more


CHANNELS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
TIED = {"tie_word_embeddings": True}
# For each tool and folder: what differs in the model, and the tool's options.
FOLDERS = {
    gptqmodel: {
        "gptq_v1_act_order": (TIED, {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}),
        "gptq_v2_mixed": (
            {"model_type": "qwen2"},
            {
                "format": "gptq_v2",
                "bits": 4,
                "group_size": 64,
                "sym": False,
                "desc_act": False,
                "dynamic": {
                    r"+:.*\.o_proj": {"bits": 3},
                    r".*\.v_proj": {"bits": 8},
                    r".*\.down_proj": {"bits": 2},
                    r"-:.*\.k_proj": {},
                },
            },
        ),
        "gptq_experts": (
            TIED
            | {
                "model_type": "qwen3_moe",
                "num_experts": 2,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 64,
                "head_dim": 16,
            },
            {"bits": 3, "group_size": 32, "sym": False, "desc_act": True},
        ),
        "gptq_gpt2": (
            {"model_type": "gpt2", "n_inner": 96, "max_position_embeddings": 32},
            {"bits": 4, "group_size": -1, "sym": True, "desc_act": False, "act_group_aware": False},
        ),
    },
    autoawq: {"awq": (TIED, {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"})},
    autoround: {
        "auto_round_gptq": (
            TIED,
            {"bits": 4, "group_size": 32, "sym": True, "layer_config": {"down_proj": {"bits": 8}}},
        ),
        "auto_round_awq": (TIED, {"bits": 4, "group_size": 32, "sym": False}),
        "auto_round_2_bits": (TIED, {"bits": 2, "group_size": 32, "sym": False}),
        "auto_round_gptqmodel": (TIED, {"bits": 3, "group_size": 32, "sym": False, "format": "auto_round:gptqmodel"}),
    },
    compressor: {
        "compressed_mixed": (
            TIED,
            {
                "groups": [
                    {"weights": grouped(4, False)},
                    {"targets": ["re:.*down_proj"], "weights": grouped(3, True)},
                    {"targets": ["model.layers.0.self_attn.o_proj"], "weights": CHANNELS},
                ]
            },
        ),
        "compressed_w8a8": (
            TIED,
            {
                "groups": [
                    {"weights": CHANNELS, "input_activations": CHANNELS | {"strategy": "tensor", "symmetric": False}}
                ]
            },
        ),
        "compressed_experts": (
            TIED
            | {
                "model_type": "qwen3_moe",
                "num_experts": 3,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
                "head_dim": 16,
            },
            {"groups": [{"weights": grouped(4, True)}], "ignore": ["lm_head", "re:.*mlp.gate$"]},
        ),
    },
    old_compressor: {
        "compressed_act_order": (
            TIED,
            {
                "groups": [
                    {"targets": ["re:.*self_attn.*proj"], "weights": grouped(4, True, actorder="group")},
                    {"targets": ["re:.*mlp.*proj"], "weights": grouped(3, True)},
                ],
                "modifier": "GPTQModifier",
            },
        ),
    },
    neural_compressor: {
        "inc_3_bits": (
            TIED,
            {"method": "RTNConfig", "format": "huggingface", "bits": 3, "group_size": 64, "use_sym": False},
        ),
        "inc_awq": (TIED, {"method": "AWQConfig", "format": "huggingface", "use_sym": False}),
        "inc_pickle": (TIED, {"method": "GPTQConfig", "format": "default", "use_sym": False, "act_order": True}),
    },
    intel: {
        "intel_rtn": (TIED, {"method": "RtnConfig", "bits": 4, "group_size": 32, "sym": False}),
        "intel_gptq_act_order": (TIED, {"method": "GPTQConfig", "bits": 4, "group_size": 32, "desc_act": True}),
        "intel_awq": (TIED, {"method": "AwqConfig", "bits": 4, "group_size": 32, "use_layer_wise": False}),
    },
}


def make(tool, name, changes, options):
    with tempfile.TemporaryDirectory() as scratch:
        source, saved, folder = Path(scratch, "float"), Path(scratch, "saved"), Path(__file__).with_name(name)
        model = tool(source, saved, save_float(source, **changes), **options).eval()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for path in saved.iterdir():
            if path.suffix == ".json" and path.name in KEPT:
                (folder / path.name).write_text(path.read_text().replace(scratch, "."))
            elif path.name in KEPT:
                shutil.copyfile(path, folder / path.name)
        ids = IDS[:2, :8].contiguous()
        save_file({"input_ids": ids, "logits": model(ids).logits.detach().float()}, folder / "expected.safetensors")


if __name__ == "__main__":
    for tool, folders in FOLDERS.items():
        for name in sys.argv[2:] or folders if tool.__name__ == sys.argv[1] else ():
            make(tool, name, *folders[name])
