import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from optimum.intel.neural_compressor import INCModelForCausalLM, PostTrainingQuantConfig
from optimum.intel.neural_compressor.integrations.hf_quantizer import quantize_in_place
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.damage import change_json, change_tensors
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=[INCModelForCausalLM, AutoModelForCausalLM])
def load(request):
    return request.param.from_pretrained


@pytest.mark.parametrize("kept", [0, 4, 200, -1])
def test_a_truncated_file_is_named(kept, folder, load):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"is damaged: model\.safetensors"):
        load(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.norm.weight",
        "model.embed_tokens.weight",
        *(f"{LAYER}.weight_{part}" for part in ("packed", "scale", "zero_point", "shape")),
    ],
)
def test_a_missing_tensor_is_named(name, folder, load):
    change_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"is damaged.*{name} is missing"):
        load(folder)


def test_a_missing_shard_is_named(model, load, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises((ValueError, OSError), match=shard.name):
        load(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", [f"{LAYER}.weight_scale", "model.norm.weight"])
def test_a_value_that_is_no_number_is_refused(name, value, folder, load):
    change_tensors(folder, lambda tensors: tensors[name].view(-1)[3].fill_(value))
    with pytest.raises(ValueError, match=f"is damaged: {name.rpartition('.')[0]}.*NaN or infinity"):
        load(folder)


@pytest.mark.parametrize("part", ["packed", "scale", "zero_point"])
@pytest.mark.parametrize("change", [lambda tensor: tensor[:-1], torch.Tensor.double], ids=["shape", "type"])
def test_a_tensor_of_the_wrong_shape_or_type_is_refused(change, part, folder, load):
    name = f"{LAYER}.weight_{part}"
    change_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(ValueError, match=f"is damaged: {LAYER}"):
        load(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"hidden_size": 128},
        {"intermediate_size": 128},
        {"vocab_size": 300},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(changes, folder, load):
    change_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match="is damaged"):
        load(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda ours: ours.pop("weights"),
        lambda ours: ours.pop("format_version"),
        lambda ours: ours["weights"].pop(0),
        lambda ours: ours["weights"][1]["names"].pop(),
        lambda ours: ours["weights"][1]["scheme"].update(bits=8),
        lambda ours: ours["weights"][1]["scheme"].update(bits=7),
        lambda ours: ours["weights"][1]["scheme"].update(group_size=32),
        lambda ours: ours["weights"][1]["scheme"].update(symmetric=True),
        lambda ours: ours["weights"][0].update(transposed=True),
        lambda ours: ours["options"].update(colour="blue"),
    ],
)
def test_a_wrong_description_of_the_weights_is_refused(change, folder, load):
    change_json(folder / "config.json", lambda config: change(config["quantization_config"]["optimum_inc"]))
    with pytest.raises(ValueError, match="is damaged"):
        load(folder)


def test_a_config_that_lost_its_quantization_is_refused(folder):
    change_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="is damaged"):
        INCModelForCausalLM.from_pretrained(folder)


def test_a_newer_format_asks_for_an_upgrade(folder, load):
    change_json(folder / "inc_config.json", lambda facts: facts.update(format_version=99))
    with pytest.raises(ValueError, match=r"inc_config\.json is of format version 99.*upgrade"):
        load(folder)
    change_json(folder / "config.json", lambda c: c["quantization_config"]["optimum_inc"].update(format_version=98))
    with pytest.raises(ValueError, match=r"version 98.*upgrade"):
        load(folder)


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 1, "report": 3}'])
def test_damaged_facts_are_refused(text, folder, load):
    (folder / "inc_config.json").write_text(text)
    with pytest.raises(ValueError, match="is damaged"):
        load(folder)


def test_a_folder_without_its_facts_still_loads_and_saves(model, folder, load, tmp_path):
    (folder / "inc_config.json").unlink()
    load(folder).save_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(load(tmp_path / "again")), logits_of(model))


def test_loading_makes_no_float_copy_of_a_weight(quantized, load, general_path, tmp_path):
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.is_cpu and result.is_floating_point():
                sizes.append(result.untyped_storage().nbytes() // result.itemsize)
            return result

    quantized().save_pretrained(tmp_path)
    with Watch():
        load(tmp_path)
    assert 0 < max(sizes) < 32 * 64


def test_the_config_and_report_come_back(model, folder, load):
    loaded = load(folder)
    assert loaded.quantization_config == model.quantization_config
    assert loaded.quantization_report == model.quantization_report
    assert not loaded.training


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"device_map": "auto"}, {"device_map": "cpu"}], ids=str)
def test_the_usual_loading_options_work(options, model, folder, load):
    logits = logits_of(load(folder, **options))
    assert logits.dtype == options.get("dtype", torch.float32)
    assert relative_error(logits, logits_of(model)) < 0.05


def test_a_subfolder_loads_and_keeps_its_tokenizer(folder, load, tmp_path):
    load(folder.parent, subfolder=folder.name).save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / "tokenizer.json").exists()


def test_a_missing_device_is_refused(folder, load):
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        load(folder, device_map="cuda:99")


def test_the_body_loads_alone_or_under_a_new_head(model, folder):
    ids = token_ids()
    classifier = AutoModelForSequenceClassification.from_pretrained(folder)
    for body in (AutoModel.from_pretrained(folder), classifier.model):
        assert torch.equal(body(ids).last_hidden_state, model.model(ids).last_hidden_state)
    assert not isinstance(classifier.score.weight, MatrixTensor)
    with torch.no_grad():
        expected = classifier.score(model.model(ids).last_hidden_state[:, -1])
    assert relative_error(logits_of(classifier, ids), expected) < 1e-5


@pytest.mark.parametrize(
    ("part", "value"),
    [
        *((part, None) for part in ("scale", "zero_point", "multipliers")),
        *(("scale", torch.tensor([value])) for value in (0.0, -1.0, torch.nan, torch.inf)),
        ("zero_point", torch.tensor([300])),
        ("multipliers", torch.ones(63)),
        ("multipliers", torch.full((64,), torch.nan)),
    ],
)
def test_missing_or_impossible_scales_of_inputs_are_refused(part, value, tmp_path):
    config = PostTrainingQuantConfig(recipes={"smooth_quant": True})
    quantize_in_place(tiny_model("llama"), config, calibrate=logits_of).save_pretrained(tmp_path)
    name = f"{LAYER}.input_{part}"
    change_tensors(tmp_path, lambda tensors: tensors.pop(name) if value is None else tensors.update({name: value}))
    with pytest.raises(ValueError, match=f"is damaged: {LAYER}"):
        INCModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("distilbert", {"sinusoidal_pos_embds": True, "dim": 64, "hidden_dim": 96}), ("bert", {})],
)
def test_the_base_of_a_masked_model_loads_with_computed_positions_or_no_pooler(model_type, options, tmp_path):
    model = tiny_model(model_type, AutoModelForMaskedLM, **options)
    quantize_in_place(model, PostTrainingQuantConfig(approach="dynamic")).save_pretrained(tmp_path)
    with torch.no_grad():
        assert torch.equal(AutoModel.from_pretrained(tmp_path)(token_ids())[0], model.base_model(token_ids())[0])
