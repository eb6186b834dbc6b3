import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import optimum.intel.neural_compressor as inc
from optimum.intel.neural_compressor.weight import Rounding
from tests.damage import change_json, count_refusals, cut_short, flip_a_bit
from tests.tiny import logits_of, relative_error, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

FOLDERS = Path(__file__).with_name("old_folders")
Classifier = inc.INCModelForSequenceClassification
# The old stack also rounded each static layer's outputs, and had one dynamic scale for a whole batch. With
# SmoothQuant its arithmetic was ours.
CASES = {
    "bert_dynamic": (Classifier, Rounding.TOKEN, 0.03),
    "bert_static": (inc.INCModelForMaskedLM, Rounding.STATIC, 0.04),
    "distilbert_smooth": (Classifier, Rounding.STATIC, 0.001),
    "distilbert_trained": (Classifier, Rounding.STATIC, 0.1),  # Its ranges for outputs clip some values.
    "gpt2_static": (inc.INCModelForCausalLM, Rounding.STATIC, 0.02),
    "t5_dynamic": (inc.INCModelForSeq2SeqLM, Rounding.TOKEN, 0.08),
}
DENSE = "bert.encoder.layer.0.output.dense"
PAIR = f"{DENSE}._packed_params._packed_params"
TABLE = "bert.embeddings.word_embeddings.module._packed_params._packed_weight"


def state_of(name):
    return torch.load(FOLDERS / name / "pytorch_model.bin", weights_only=True)


@torch.no_grad()
def old_and_new(model, name):
    inputs = load_file(FOLDERS / name / "expected.safetensors")
    return inputs.pop("logits"), model(**inputs)[0]


@pytest.fixture
def changed(tmp_path):
    """Copies a folder, with other entries in its state dict. None removes one."""

    def make(name, entries=None):
        folder = shutil.copytree(FOLDERS / name, tmp_path / name)
        state = {key: value for key, value in (state_of(name) | (entries or {})).items() if value is not None}
        torch.save(state, folder / "pytorch_model.bin")
        return folder

    return make


@pytest.mark.parametrize("name", CASES)
def test_an_old_folder_gives_the_old_outputs_and_is_saved_in_our_format(name, tmp_path):
    model_class, rounding, tolerance = CASES[name]
    model = model_class.from_pretrained(FOLDERS / name)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert {layer.weight.matrices[0].rounding for layer in layers} == {rounding}
    assert model.inc_config.quantization["is_static"] == (rounding == Rounding.STATIC)
    old, new = old_and_new(model, name)
    assert relative_error(new, old) < tolerance

    model.save_pretrained(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".md"}
    assert torch.equal(old_and_new(model_class.from_pretrained(tmp_path), name)[1], new)


def test_weights_and_input_grids_are_kept_exactly():
    state, model = state_of("bert_static"), inc.INCModelForMaskedLM.from_pretrained(FOLDERS / "bert_static")
    model.tie_weights()
    for layer, grid in {DENSE: DENSE, "cls.predictions.decoder": "cls.predictions_decoder"}.items():
        (weight, bias), module = state[f"{layer}._packed_params._packed_params"], model.get_submodule(layer)
        assert torch.equal(module.weight.dequantize(), weight.dequantize()) and torch.equal(module.bias, bias)
        scales = module.weight.matrices[0].unpack().input_scales
        assert scales.scale == state[f"{grid}_input_scale_0"]
        assert scales.zero_point + 128 == state[f"{grid}_input_zero_point_0"]


def test_a_row_of_an_embedding_moves_by_at_most_half_a_step(changed):
    codes = torch.randint(256, (48, 32), generator=torch.Generator().manual_seed(0))
    scales, zeros = torch.full((48,), 0.01), torch.linspace(-20, 280, 48)  # Some rows lie on one side of zero.
    table = torch.quantize_per_channel((codes - zeros[:, None]) * 0.01, scales, zeros, 0, torch.quint8)
    model = Classifier.from_pretrained(changed("bert_dynamic", {TABLE: table}))
    assert (model.get_input_embeddings().weight.dequantize() - table.dequantize()).abs().max() < 0.0056


def test_a_weight_with_one_scale_and_a_zero_point_is_kept_exactly(changed):
    weight, bias = state_of("bert_dynamic")[PAIR]
    weight = torch.quantize_per_tensor(weight.dequantize(), 0.005, 7, torch.qint8)
    model = Classifier.from_pretrained(changed("bert_dynamic", {PAIR: (weight, bias)}))
    assert torch.equal(model.get_submodule(DENSE).weight.dequantize(), weight.dequantize())


def test_a_static_layer_without_a_grid_of_its_own_is_dynamic_and_reported(changed):
    folder = changed("bert_static", {f"{DENSE}_input_scale_0": None, f"{DENSE}_input_zero_point_0": None})
    report = str(inc.INCModelForMaskedLM.from_pretrained(folder).quantization_report)
    assert any(line.startswith(DENSE) and "dynamic" in line and "no scale" in line for line in report.splitlines())


def test_a_smoothed_layer_that_stayed_float_takes_in_its_multipliers(changed):
    folder = changed(
        "distilbert_smooth", {f"classifier.sq_linear.quant.{part}": None for part in ("scale", "zero_point")}
    )
    model = Classifier.from_pretrained(folder)
    assert type(model.classifier) is torch.nn.Linear
    assert relative_error(*old_and_new(model, "distilbert_smooth")) < 0.02


def test_an_old_folder_opens_as_its_base_model(notices):
    base, whole = (each.from_pretrained(FOLDERS / "bert_static") for each in (inc.INCModel, inc.INCModelForMaskedLM))
    assert torch.equal(old_and_new(base, "bert_static")[1], old_and_new(whole.bert, "bert_static")[1])
    assert sum("cls.predictions.transform.dense.weight" in notice for notice in notices()) == 1


def test_an_old_language_model_keeps_its_tokenizer_and_generation_settings(changed, tmp_path):
    folder = changed("gpt2_static")
    tiny_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "pad_token_id": 0}')
    model = inc.INCModelForCausalLM.from_pretrained(folder)
    assert model.generate(torch.tensor([[5, 6]])).shape == (1, 5)
    model.save_pretrained(tmp_path / "new")
    assert (tmp_path / "new" / "tokenizer.json").exists()


def test_file_name_finds_old_weights_of_another_name(changed):
    folder = changed("bert_dynamic")
    (folder / "pytorch_model.bin").rename(folder / "best_model.pt")
    model = Classifier.from_pretrained(folder, file_name="best_model.pt", id2label=dict(enumerate("abc")))
    assert relative_error(*old_and_new(model, "bert_dynamic")) < 0.03 and model.config.id2label[2] == "c"


@pytest.mark.parametrize("file_name", ["other.safetensors", "other.bin", "pytorch_model.bin"])
def test_file_name_finds_float_weights_and_their_summary(file_name, tmp_path):
    (original := tiny_model("llama")).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / file_name)
    if file_name.endswith(".bin"):
        torch.save(original.state_dict(), tmp_path / file_name)
    inc.INCConfig(pruning={"sparsity": 50.0}).save_pretrained(tmp_path)
    model = inc.INCModelForCausalLM.from_pretrained(tmp_path, file_name=file_name)
    assert torch.equal(logits_of(model), logits_of(original)) and model.inc_config.pruning == {"sparsity": 50.0}
    inc.convert_to_quantized_model(model, inc.RtnConfig()).save_pretrained(tmp_path / "new")
    assert torch.equal(logits_of(inc.INCModelForCausalLM.from_pretrained(tmp_path / "new")), logits_of(model))


def test_an_old_folder_is_not_quantized_again():
    with pytest.raises(ValueError, match="already quantized"):
        Classifier.from_pretrained(FOLDERS / "bert_dynamic", quantization_config=inc.RtnConfig())


def test_a_task_that_an_old_folder_lacks_is_refused():
    with pytest.raises(ValueError, match=r"qa_outputs.*another task"):
        inc.INCModelForQuestionAnswering.from_pretrained(FOLDERS / "bert_dynamic")


def per_row(shape, scale=0.1, axis=0):
    count = shape[axis]
    codes, zeros = torch.ones(shape, dtype=torch.int8), torch.zeros(count, dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(codes, torch.full((count,), scale).double(), zeros, axis)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (lambda: {PAIR: (per_row((32, 40)), torch.zeros(32))}, r"dense\.weight is \[32, 40\]"),
        (lambda: {PAIR: (per_row((32, 48), axis=1), torch.zeros(32))}, "for each row"),
        (lambda: {PAIR: (per_row((32, 48), scale=torch.nan), torch.zeros(32))}, "scales must be"),
        (lambda: {PAIR: (per_row((32, 48)), torch.full((32,), torch.inf))}, r"dense\.bias holds NaN or infinity"),
        (lambda: {PAIR: "weights"}, "no pair"),
        (lambda: {PAIR: None}, "lacks 2 weights"),
        (lambda: {TABLE: torch.zeros(48, 32)}, "no quantized matrix"),
        (lambda: {f"{DENSE}_input_scale_0": torch.tensor(0.0)}, "must be above 0"),
        (lambda: {f"{DENSE}_input_zero_point_0": torch.tensor(256)}, "from 0 to 255"),
        (lambda: {f"{DENSE}_input_zero_point_0": None}, "one scale and one zero point"),
        (lambda: {f"{DENSE}.input_scale": torch.ones(47)}, "48 finite multipliers"),
        (lambda: {"best_configure": {}}, "names no approach"),
        (lambda: {"extra": torch.zeros(()).expand(2**20, 2**20)}, "more values than"),
    ],
)
def test_a_damaged_old_folder_is_refused(entries, message, changed):
    with pytest.raises(ValueError, match=message) as caught:
        inc.INCModelForMaskedLM.from_pretrained(changed("bert_static", entries()))
    assert "damaged" in str(caught.value)


def test_an_old_file_that_is_cut_or_has_a_wrong_bit_is_refused_or_computes_the_same(changed):
    def run(folder):
        return old_and_new(Classifier.from_pretrained(folder), "bert_dynamic")[1]

    damages = [("*.bin", cut_short), *[("*.bin", flip_a_bit)] * 3]
    assert count_refusals(run, changed("bert_dynamic"), damages, 32) >= 20


def test_an_old_file_that_was_compressed_is_refused(changed):
    file = changed("bert_dynamic") / "pytorch_model.bin"
    with zipfile.ZipFile(FOLDERS / "bert_dynamic" / file.name) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="was compressed"):
        Classifier.from_pretrained(file.parent)


def test_an_old_config_that_is_far_larger_than_its_file_is_refused_before_it_is_filled(changed):
    path = changed("bert_dynamic") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocab_size": 2**40}))
    with pytest.raises(ValueError, match=r"asks for [\d,]+ weights"):
        Classifier.from_pretrained(path.parent)


def test_an_old_config_with_too_few_layers_is_refused(changed):
    second = {key.replace("layer.0", "layer.1"): value for key, value in state_of("bert_dynamic").items()}
    change_json((folder := changed("bert_dynamic", second)) / "config.json", lambda c: c.update(num_hidden_layers=1))
    with pytest.raises(ValueError, match=r"layer\.1.*config\.json has fewer layers"):
        Classifier.from_pretrained(folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["TorchScript", "could run code", "cut short"])
def test_what_cannot_be_read_safely_is_refused_with_the_command_that_makes_it_anew(kind, changed, tmp_path):
    folder = changed("bert_dynamic", {"extra": Touches(tmp_path / "ran")})
    config, file = json.loads((folder / "config.json").read_text()), folder / "pytorch_model.bin"
    (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": "owner/float-model"}))
    if kind == "TorchScript":
        torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(1, 2)).save(file)
    elif kind == "cut short":
        file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(ValueError, match=f"{kind}.*optimum-cli inc quantize -m owner/float-model -o"):
        Classifier.from_pretrained(folder, weights_only=False)
    assert not (tmp_path / "ran").exists()
