"""Quantizes with auto-round."""

import os
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE, STEPS, SAMPLES_A_STEP = 64, 50, 2
WINDOWS_NAME, WEIGHTS_NAME = "windows.safetensors", "dequantized.safetensors"


def convert(source: str, folder: str, width: str) -> None:
    import auto_round

    bits = int(width)
    os.chdir(folder)  # It keeps files of its own in the working folder.
    windows = load_file(WINDOWS_NAME)["windows"]
    model, layers = auto_round.AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
        bits=bits,
        group_size=GROUP_SIZE,
        sym=False,
        iters=STEPS,
        batch_size=SAMPLES_A_STEP,
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        amp=False,  # bfloat16 is slow on CPUs without it.
        device_map="cpu",
        low_cpu_mem_usage=False,
    ).quantize()
    names = [f"{name}.weight" for name, settings in layers.items() if settings["bits"] == bits]
    weights = {name: model.get_parameter(name).detach().contiguous() for name in names}
    if not weights or any(len(weight[0, :GROUP_SIZE].unique()) > 2**bits for weight in weights.values()):
        sys.exit(f"auto-round returned weights that are not rounded to {bits} bits.")
    save_file(weights, WEIGHTS_NAME, {"version": auto_round.__version__})
