"""One folder on any device."""

import copy
import gc
import weakref
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM, PostTrainingQuantConfig
from optimum.intel.neural_compressor.cli import env
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.gpu import layout
from optimum.intel.neural_compressor.kernels.gpu.matrix import PortableGpuMatrix, linear_op
from optimum.intel.neural_compressor.nn.placement import Placement
from optimum.intel.neural_compressor.runtime.survey import block_outcomes
from optimum.intel.neural_compressor.weight import InputScales, Rounding, Scheme
from tests.checkpoint.foreign import samples
from tests.tiny import logits_of, relative_error, token_ids
from tests.weights import random_weight

pytestmark = pytest.mark.usefixtures("general_path")
EXACT = {"compute_dtype": "fp32", "group_size": 32}
TIED = {"tie_word_embeddings": True}


def error_on(device, model, expected):
    return relative_error(logits_of(model, token_ids().to(device)).cpu(), expected)


def kinds_of_matrices(model):
    return {type(matrix).__name__ for weight in model.parameters() for matrix in getattr(weight, "matrices", ())}


@pytest.fixture
def saved(quantized, tmp_path):
    """A folder, and its logits on the CPU."""
    model = quantized(sizes=TIED, **EXACT)
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved", logits_of(model)


@pytest.mark.parametrize(("model_type", "bits"), [("llama", 4), ("gpt2", 2), ("mixtral", 8), ("gemma3_text", 5)])
def test_a_model_moves_there_and_back_and_stays_packed_and_tied(model_type, bits, gpu, quantized):
    model = quantized(model_type, TIED, bits=bits, **EXACT)
    expected, size = logits_of(model), model.get_memory_footprint()
    assert model.to(gpu).device == gpu and kinds_of_matrices(model) == {"GpuMatrix"}
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model.get_memory_footprint() < 1.2 * size and error_on(gpu, model, expected) < 1e-4
    assert error_on(gpu, model.bfloat16(), expected) < 0.15
    assert (
        kinds_of_matrices(model.to("cpu", torch.float32)) == {"NativeMatrix"}
        and error_on("cpu", model, expected) < 0.02
    )


def test_the_native_path_ends_quietly_with_a_move_and_begins_again(gpu, quantized, monkeypatch, notices):
    monkeypatch.delenv("OPTIMUM_INC_RUNTIME")
    model, ids = quantized(**EXACT), token_ids(1, 6)
    expected = model.generate(ids, max_new_tokens=4, do_sample=False)
    old = weakref.ref(model.lm_head.weight.matrices[0])
    assert torch.equal(model.to(gpu).generate(ids.to(gpu), max_new_tokens=4, do_sample=False).cpu(), expected)
    gc.collect()
    with block_outcomes(model.cpu()) as outcomes:
        model.generate(ids, max_new_tokens=1)
    assert old() is None and set(outcomes.values()) == {None}
    assert not [notice for notice in notices() if "layer by layer" in notice]


@pytest.mark.parametrize("loader", [INCModelForCausalLM, AutoModelForCausalLM])
def test_device_map_loads_there_and_what_is_saved_there_is_the_same(loader, gpu, saved, tmp_path):
    model = loader.from_pretrained(saved[0], device_map=gpu.type)
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {gpu}
    assert kinds_of_matrices(model) == {"GpuMatrix"} and error_on(gpu, model, saved[1]) < 1e-4
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (saved[0] / "model.safetensors").read_bytes()


@pytest.mark.parametrize("loader", [INCModelForCausalLM, AutoModelForCausalLM])
def test_auto_plans_with_packed_sizes_and_what_does_not_fit_runs_on_the_cpus_kernels(loader, gpu, saved):
    size = loader.from_pretrained(saved[0]).get_memory_footprint()
    whole = loader.from_pretrained(saved[0], device_map="auto", max_memory={gpu.index: 2 * size, "cpu": 10**9})
    assert kinds_of_matrices(whole) == {"GpuMatrix"}
    split = loader.from_pretrained(saved[0], device_map="auto", max_memory={gpu.index: size * 3 // 4, "cpu": 10**9})
    assert kinds_of_matrices(split) == {"GpuMatrix", "NativeMatrix"} and error_on(gpu, split, saved[1]) < 1e-4


@pytest.mark.parametrize("name", ["gptq_v1_act_order", "compressed_experts"])
def test_another_tools_folder_loads_there(name, gpu):
    model = samples.load(name, device_map=gpu.type, compute_dtype="fp32")
    assert {tensor.device for tensor in model.parameters()} == {gpu} and samples.error_of(model, name) < 0.02
    assert kinds_of_matrices(model) <= {"GpuMatrix", "OrderedMatrix"}


def test_a_device_map_by_module_is_followed_or_refused_by_name(gpu, saved):
    places = {"model.embed_tokens": gpu, "model.layers.0": "cpu", "model.layers.1": gpu, "model.norm": gpu}
    places |= {"model.rotary_emb": gpu, "lm_head": gpu}
    model = INCModelForCausalLM.from_pretrained(saved[0], device_map=places)
    assert model.model.layers[0].mlp.up_proj.weight.is_cpu and error_on(gpu, model, saved[1]) < 1e-4
    assert model.generate(token_ids(1, 3).to(gpu), max_new_tokens=3, min_new_tokens=3).shape == (1, 6)
    with pytest.raises(ValueError, match="one tied weight"):
        INCModelForCausalLM.from_pretrained(saved[0], device_map=places | {"lm_head": "cpu"})
    with pytest.raises(ValueError, match=r"no device for model\.layers\.1"):
        INCModelForCausalLM.from_pretrained(saved[0], device_map={k: v for k, v in places.items() if "1" not in k})


def test_a_device_that_is_not_there_is_named_before_anything_is_read_or_moved(device, quantized):
    absent = "cuda" if device.type == "xpu" else "xpu"
    for name in (absent, f"{absent}:1", "tpu9", 99):
        with pytest.raises(
            ValueError, match=f"device_map='{name}' is not available: (this machine has cpu|torch .* without)"
        ):
            INCModelForCausalLM.from_pretrained("no such folder", device_map=name)
    with pytest.raises(ValueError, match="'disk' is not supported"):
        INCModelForCausalLM.from_pretrained("no such folder", device_map={"": "disk"})
    model = quantized()
    with pytest.raises(ValueError, match=f"device='{absent}' is not available"):
        model.to(absent)
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_on_a_mac_auto_means_the_cpu_and_its_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert Placement.read("auto") is None
    with pytest.raises(ValueError, match="Apple's GPUs"):
        Placement.read("mps")


def test_copies_and_loaded_states_are_on_the_device(gpu, quantized):
    model, other = quantized(**EXACT), quantized(bits=2, **EXACT).to(gpu)
    expected = logits_of(model)
    other.load_state_dict(model.state_dict())
    for each in (other, copy.deepcopy(other)):
        assert error_on(gpu, each, expected) < 1e-4


def test_gradients_pass_a_slice_of_the_weight_at_a_time(gpu, monkeypatch):
    monkeypatch.setattr(layout, "SLICE_VALUES", 16 * 64)
    weight = random_weight(Scheme(8, -1, True), 40, 64)
    weight = replace(weight, input_scales=InputScales(torch.rand(64) + 0.5))
    matrix, pull = pack(weight.to(gpu), rounding=Rounding.TOKEN), torch.randn(2, 3, 40)
    x, bias = torch.randn(2, 3, 64).to(gpu).requires_grad_(), torch.zeros(40, device=gpu, requires_grad=True)
    matrix.linear(x, bias).mul_(pull.to(gpu)).sum().backward()
    assert relative_error(x.grad.cpu(), pull @ weight.dequantize()) < 2e-3
    assert relative_error(bias.grad.cpu(), pull.sum((0, 1))) < 1e-5


def test_inputs_in_another_order_move_with_their_weight(gpu):
    weight = replace(random_weight(Scheme(4, 32, False), 16, 128), input_order=torch.randperm(128).int())
    matrix, x = pack(weight.to(gpu), rounding=Rounding.NONE), torch.randn(3, 128)
    assert matrix.device == gpu and relative_error(matrix.linear(x.to(gpu)).cpu(), x @ weight.dequantize().T) < 1e-4
    assert torch.equal(matrix.unpack().dequantize(), weight.dequantize())


def test_operands_that_do_not_fit_never_reach_a_kernel(gpu):
    matrix = pack(random_weight(Scheme(4, 32, True), 8, 64).to(gpu))
    assert matrix.linear(torch.ones(0, 64, device=gpu)).shape == (0, 8)
    with pytest.raises(TypeError, match=f"on {gpu}, not torch.float32 on cpu"):
        matrix.linear(torch.ones(1, 64))
    with pytest.raises(ValueError, match="64 inputs"):
        matrix.linear(torch.ones(1, 32, device=gpu))
    with pytest.raises(ValueError, match="not the parts of a weight"):
        linear_op(torch.ones(1, 128, device=gpu), None, *matrix.held._replace(inputs=128))


@pytest.mark.parametrize(("model_type", "backend"), [("gpt2", ""), ("llama", "portable")])
@pytest.mark.slow
def test_a_model_with_a_tied_head_compiles_into_one_graph(model_type, backend, device, quantized):
    """On the CPU, the second is with the layers that a GPU has."""
    if device.type == "sim":
        pytest.skip("torch.compile does not know the simulated device")
    model, ids = quantized(model_type, TIED | {"num_hidden_layers": 1}, **EXACT).to(device), token_ids().to(device)
    for weight in model.parameters() if backend else ():
        if hasattr(weight, "matrices"):
            weight.matrices = (PortableGpuMatrix(weight.matrices[0].unpack().to(device), Rounding.NONE, False),)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    assert relative_error(compiled(ids, use_cache=False).logits.detach(), logits_of(model, ids)) < 1e-4


def test_a_cuda_graph_replays_a_decoding_step(gpu, quantized):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA")
    model = quantized(sizes={"hidden_size": 128}, group_size=64).to(gpu, torch.bfloat16)
    step, x = model.model.layers[0].mlp, torch.randn(1, 128, device=gpu, dtype=torch.bfloat16)
    with torch.no_grad():
        step(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = step(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, step(x))
    ids, options = token_ids(1, 6).to(gpu), {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert torch.equal(
        model.to(torch.float32).generate(ids, cache_implementation="static", **options), model.generate(ids, **options)
    )


def test_an_int8_diffusion_pipeline_draws_there_what_it_draws_on_the_cpu(gpu, tmp_path):
    def draw(pipeline):
        generator = torch.Generator().manual_seed(1)
        return pipeline("a house", num_inference_steps=1, generator=generator, output_type="pt").images.cpu() - 0.5

    pytest.importorskip("diffusers")
    from optimum.intel.neural_compressor import INCStableDiffusionPipeline
    from tests.tiny_diffusion import tiny_pipeline

    pipeline = INCStableDiffusionPipeline(**tiny_pipeline().components, requires_safety_checker=False)
    pipeline.quantize(PostTrainingQuantConfig(approach="dynamic"))
    pipeline.save_pretrained(tmp_path)
    loaded = INCStableDiffusionPipeline.from_pretrained(tmp_path, device_map=str(gpu))
    assert loaded.unet.device == gpu and relative_error(draw(loaded), draw(pipeline)) < 0.1


def test_env_shows_the_kernels_that_were_chosen(gpu, capsys, monkeypatch):
    monkeypatch.setattr(env, "SHOWN_WIDTH", 128)
    env.run(Namespace())
    assert f"kernels on {gpu} for 4 bits, groups of 128, asymmetric: " in capsys.readouterr().out
