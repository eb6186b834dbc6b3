import copy
import importlib
import json
import shutil
import sys
from fnmatch import fnmatch
from functools import partial

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.intel.neural_compressor import (
    AccuracyCriterion,
    INCQuantizer,
    INCStableDiffusionPipeline,
    PostTrainingQuantConfig,
    RtnConfig,
)
from optimum.intel.neural_compressor.checkpoint import writer
from optimum.intel.neural_compressor.loading import diffusers as loading
from optimum.intel.neural_compressor.weight import Rounding
from tests.damage import change_a_tensor, change_a_value, count_refusals, cut_short, zero_the_tail
from tests.tiny import relative_error

PROMPTS = ["a cat", "two dogs"]
STATIC, DYNAMIC = PostTrainingQuantConfig(approach="static"), PostTrainingQuantConfig(approach="dynamic")
FLOAT = {"weight": {"dtype": "fp32"}}
CONVOLUTION = "mid_block.resnets.0.conv1"


def draw(pipeline):
    """Centred, so that a grey picture is far from any other."""
    generator = torch.Generator().manual_seed(1)
    return pipeline("a red house", num_inference_steps=2, generator=generator, output_type="pt").images - 0.5


def matrices(module):
    return {name: weight.matrices[0] for name, weight in module.named_parameters() if hasattr(weight, "matrices")}


def quantized_parts(pipeline):
    return [name for name in ("text_encoder", "unet", "vae") if matrices(getattr(pipeline, name))]


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.fixture(scope="module")
def original(float_pipeline_folder):
    """Not to be changed."""
    return INCStableDiffusionPipeline.from_pretrained(float_pipeline_folder)


@pytest.fixture
def pipeline(original):
    return copy.deepcopy(original)


@pytest.fixture(scope="module")
def static(original):
    return copy.deepcopy(original).quantize(STATIC, PROMPTS, num_inference_steps=2)


@pytest.fixture(scope="module")
def saved(static, tmp_path_factory):
    static.save_pretrained(folder := tmp_path_factory.mktemp("int8"))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_static_int8_draws_what_float_draws_on_our_kernels(original, static, notices):
    assert 0 < relative_error(draw(static), draw(original)) < 0.15
    assert quantized_parts(static) == ["text_encoder", "unet", "vae"]
    assert matrices(static.unet)[f"{CONVOLUTION}.weight"].rounding == Rounding.STATIC
    assert matrices(static.vae)[f"encoder.{CONVOLUTION}.weight"].rounding == Rounding.STATIC
    assert not [notice for notice in notices() if "float copy" in notice]


@pytest.mark.parametrize("approach", ["dynamic", "auto"])
def test_dynamic_int8_needs_no_prompts(original, pipeline, approach):
    pipeline.quantize(PostTrainingQuantConfig(approach=approach), components=["unet", "vae"])
    assert quantized_parts(pipeline) == ["unet", "vae"]
    assert Rounding.STATIC not in {matrix.rounding for matrix in matrices(pipeline.unet).values()}
    assert 0 < relative_error(draw(pipeline), draw(original)) < 0.15


def test_a_static_range_covers_every_step_of_every_prompt(pipeline):
    seen = []
    layer = pipeline.unet.get_submodule(CONVOLUTION)
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pipeline.quantize(STATIC, PROMPTS, "unet", num_inference_steps=3)
    assert len(seen) == 3 * len(PROMPTS)
    scales, pixels = layer.weight.matrices[0].input_scales, torch.cat(seen).movedim(1, -1)
    low, high = (pixels if scales.multipliers is None else pixels * scales.multipliers[: pixels.shape[-1]]).aminmax()
    assert scales.scale == pytest.approx(float(high - low) / 255, rel=0.01)


def test_names_start_with_their_component_and_one_left_float_is_saved_as_float(pipeline, tmp_path):
    rules = {f"unet.{CONVOLUTION}": FLOAT, "vae.*": FLOAT}
    pipeline.quantize(PostTrainingQuantConfig(approach="dynamic", op_name_dict=rules)).save_pretrained(tmp_path)
    assert quantized_parts(pipeline) == ["text_encoder", "unet"]
    records = {layer.name: layer.scheme for layer in pipeline.unet.quantization_report.layers}
    assert records[CONVOLUTION] == "float" and records["mid_block.resnets.0.conv2"] != "float"
    assert isinstance(diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae"), diffusers.AutoencoderKL)


def test_tuning_scores_the_pipeline_until_it_is_close_enough(original, pipeline):
    expected, scores = draw(original), []

    def score(candidate):
        scores.append(1 - relative_error(draw(candidate), expected))
        return scores[-1]

    config = PostTrainingQuantConfig(approach="dynamic", accuracy_criterion=AccuracyCriterion(tolerable_loss=0.2))
    pipeline.quantize(config, components="vae", eval_fn=score)
    assert scores[0] == 1 and 0.8 < scores[-1] < 1
    assert pipeline.vae.quantization_report.trials


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization_config": STATIC}, "needs prompts"),
        ({"quantization_config": RtnConfig()}, "takes a PostTrainingQuantConfig"),
        ({"quantization_config": PostTrainingQuantConfig(approach="dynamic", op_name_dict={"x": FLOAT})}, "no layer"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": [{"text": "a cat"}]}, "must be strings"),
        ({"components": ["unet", "scheduler"]}, "use some of text_encoder, unet, vae"),
        ({"num_inference_steps": 0}, "at least 1"),
        ({"steps": 2, "output_type": "pil"}, "does not support output_type, steps"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(original, monkeypatch, arguments, message):
    monkeypatch.setattr(original, "encode_prompt", lambda *_, **__: pytest.fail("The pipeline ran."))
    with pytest.raises(ValueError, match=message):
        original.quantize(**{"quantization_config": DYNAMIC} | arguments)


def test_a_quantized_or_half_precision_component_is_refused(static, pipeline):
    with pytest.raises(ValueError, match="already quantized"):
        static.quantize(DYNAMIC)
    with pytest.raises(ValueError, match="load the pipeline with dtype"):
        pipeline.to(torch.bfloat16).quantize(DYNAMIC)


def test_an_error_in_calibration_leaves_the_pipeline_float(original, pipeline):
    with pytest.raises(ValueError, match="divisible by 8"):
        pipeline.quantize(STATIC, PROMPTS, height=17, width=16)
    assert torch.equal(draw(pipeline), draw(original))


def test_loading_and_saving_again_change_nothing(static, folder):
    loaded = INCStableDiffusionPipeline.from_pretrained(folder)
    assert quantized_parts(loaded) == ["text_encoder", "unet", "vae"]
    assert torch.equal(draw(loaded), draw(static))
    assert loaded.unet.quantization_report == static.unet.quantization_report
    before = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
    (folder / "README.md").write_text("mine")
    loaded.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*.safetensors")} == before
    assert (folder / "README.md").read_text().count("\nmine\n") == 1


def test_the_folder_is_small_and_holds_no_pickle(float_pipeline_folder, saved):
    assert {path.suffix for path in saved.rglob("*") if path.is_file()} <= {".json", ".jinja", ".md", ".safetensors"}
    float_bytes = (float_pipeline_folder / "unet" / "diffusion_pytorch_model.safetensors").stat().st_size
    assert (saved / "unet" / "model.safetensors").stat().st_size < 0.3 * float_bytes


def test_loading_never_fills_a_float_weight(static, saved):
    shapes = {static.unet.get_parameter(name).shape for name in matrices(static.unet) if "conv1" in name}
    filled = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_float = type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta
            if is_float and result.shape in shapes and function is not torch.ops.aten.empty.memory_format:
                filled.append(str(function))
            return result

    config = json.loads((saved / "unet" / "config.json").read_text())
    with Watch():
        loading.ComponentReader(saved / "unet", config).load(diffusers.UNet2DConditionModel, torch.float32)
    assert shapes and set(filled) <= {"aten.detach.default"}


def test_it_loads_in_bfloat16(static, saved):
    loaded = INCStableDiffusionPipeline.from_pretrained(saved, dtype=torch.bfloat16)
    inputs = torch.randn(1, 4, 8, 8), torch.randn(1, 16, 32)
    with torch.no_grad():
        sample = loaded.unet(inputs[0].bfloat16(), 500, inputs[1].bfloat16()).sample
        assert sample.dtype == torch.bfloat16
        assert relative_error(sample, static.unet(inputs[0], 500, inputs[1]).sample) < 0.15


def test_a_pipeline_on_the_hub_loads_from_the_files_that_are_asked_for(static, saved, tmp_path, monkeypatch):
    def download(name, allow_patterns, token):
        for path in filter(lambda path: path.is_file(), saved.rglob("*")):
            if any(fnmatch(str(path.relative_to(saved)), pattern) for pattern in allow_patterns):
                (target := tmp_path / path.relative_to(saved)).parent.mkdir(exist_ok=True)
                shutil.copy(path, target)
        return tmp_path

    monkeypatch.setattr(loading, "snapshot_download", download)
    monkeypatch.setattr(INCStableDiffusionPipeline, "download", lambda *_, **__: saved)
    assert torch.equal(draw(INCStableDiffusionPipeline.from_pretrained("someone/int8", token="t")), draw(static))


def test_stock_diffusers_raises_and_names_our_class(saved):
    with pytest.raises(ValueError, match="load it with INCStableDiffusionPipeline"):
        diffusers.DiffusionPipeline.from_pretrained(saved)


def test_a_failed_save_leaves_the_earlier_folder_whole(static, folder, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}
    monkeypatch.setattr(writer, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        static.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()} == before


def test_saving_refuses_a_float_pipelines_folder_and_options_that_it_lacks(static, float_pipeline_folder, tmp_path):
    with pytest.raises(FileExistsError):
        static.save_pretrained(float_pipeline_folder)
    with pytest.raises(ValueError, match="safe_serialization=False, variant='fp16'"):
        static.save_pretrained(tmp_path, safe_serialization=False, variant="fp16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("conv_in.bias"), "conv_in.bias is missing"),
        (lambda tensors: tensors.pop(f"{CONVOLUTION}.input_scale"), "input_scale is missing"),
        (lambda tensors: tensors["conv_in.bias"].fill_(torch.nan), "holds NaN"),
        (lambda tensors: tensors.update({"conv_in.bias": torch.zeros(3)}), r"is \[3\], but config.json"),
        (lambda tensors: tensors.update({"other.weight": torch.zeros(3)}), "it stores other.weight"),
    ],
)
def test_damaged_tensors_are_named(folder, change, message):
    change(tensors := load_file(path := folder / "unet" / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    with pytest.raises(ValueError, match=f"unet is damaged: .*{message}"):
        INCStableDiffusionPipeline.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.pop("quantization_config"), "lost its quantization_config"),
        (lambda config: config.update(_class_name="DDIMScheduler"), "not a model of diffusers"),
        (lambda config: config.update(layers_per_block=10**9), "layers_per_block is 1000000000.*at most 1,024"),
        (lambda config: config.update(norm_num_groups=0), "no model can be built"),
    ],
)
def test_a_damaged_config_is_named(folder, change, message):
    edit_json(folder / "unet" / "config.json", change)
    with pytest.raises(ValueError, match=message):
        INCStableDiffusionPipeline.from_pretrained(folder)


def test_a_damaged_component_is_refused_or_computes_the_same(folder):
    @torch.no_grad()
    def run(vae):
        reader = loading.ComponentReader(vae, loading._quantized_config(vae))
        return reader.load(diffusers.AutoencoderKL, torch.float32)(torch.ones(1, 3, 8, 8)).sample

    weights = partial(change_a_value, within=("quantization_config", "optimum_inc", "weights"))
    damages = [("*.*s*", cut_short), ("*.safetensors", change_a_tensor), ("config.json", weights)]
    assert count_refusals(run, folder / "vae", damages, 12) >= 9


def test_a_pickled_component_is_refused_with_the_way_to_make_it_anew(float_pipeline_folder, tmp_path):
    folder = shutil.copytree(float_pipeline_folder, tmp_path / "old")
    (folder / "unet" / "inc_config.json").write_text('{"quantization": {"is_static": true}, "pruning": {}}')
    with pytest.raises(ValueError, match=r"unet was quantized by optimum-intel.*\.quantize\("):
        INCStableDiffusionPipeline.from_pretrained(folder)


def test_the_quantizer_writes_a_unet_that_the_pipeline_loads(float_pipeline_folder, original, tmp_path):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(float_pipeline_folder)

    def calibrate(unet):
        pipeline.unet = unet
        pipeline(PROMPTS, num_inference_steps=2)

    pipeline.save_pretrained(tmp_path / "out")
    quantizer = INCQuantizer.from_pretrained(pipeline.unet, calibration_fn=calibrate)
    quantizer.quantize(STATIC, tmp_path / "out" / "unet", remove_unused_columns=False)
    assert not list((tmp_path / "out" / "unet").glob("diffusion_pytorch_model*"))
    with pytest.raises(FileExistsError):
        quantizer.quantize(STATIC, float_pipeline_folder / "unet")
    pipeline.save_pretrained(tmp_path / "again")
    for name in ("out", "again"):
        loaded = INCStableDiffusionPipeline.from_pretrained(tmp_path / name)
        assert quantized_parts(loaded) == ["unet"]
        assert torch.equal(draw(loaded), draw(pipeline))
    assert relative_error(draw(loaded), draw(original)) < 0.15


def test_without_diffusers_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.delitem(sys.modules, loading.__name__)
    with pytest.raises(ImportError, match="pip install diffusers"):
        importlib.import_module(loading.__name__)


def test_a_pushed_pipeline_loads_by_the_line_in_its_card(hub, static):
    static.push_to_hub("org/painter")
    card = hub.text("org/painter")
    assert "library_name: diffusers" in card and all(f"\n{name}:\n" in card for name in ("text_encoder", "unet", "vae"))
    exec(card.split("```")[1].removeprefix("python"), names := {})
    assert torch.equal(draw(names["model"]), draw(static))


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder"])
def test_int8_and_float_components_have_checksums(part, saved, tmp_path):
    zero_the_tail(next(shutil.copytree(saved, tmp_path / "copy").glob(f"{part}/*.safetensors")))
    with pytest.raises(ValueError, match=f"{part} is damaged"):
        INCStableDiffusionPipeline.from_pretrained(tmp_path / "copy")
