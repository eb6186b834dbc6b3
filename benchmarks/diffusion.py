"""The two large parts of Stable Diffusion."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.harness.options import Parser, at_least
from benchmarks.harness.report import Row, machine, print_table
from benchmarks.harness.turns import best_seconds, seconds_of
from optimum.intel import neural_compressor as inc
from optimum.intel.neural_compressor.conversion.pipeline import convert
from optimum.intel.neural_compressor.nn.layers import memory_footprint

diffusers: Any = importlib.import_module("diffusers")  # Its annotations are those of its placeholder classes.

PIXELS_A_LATENT, TEXT_TOKENS, TEXT_WIDTH = 8, 77, 768

Run = Callable[[Any], torch.Tensor]


def unet(side: int) -> tuple[torch.nn.Module, Run]:
    """Stable Diffusion 1.5's, with one layer a block in place of two. A step is two rows, for guidance."""
    latents, text = torch.randn(2, 4, side, side), torch.randn(2, TEXT_TOKENS, TEXT_WIDTH)
    module = diffusers.UNet2DConditionModel(layers_per_block=1, cross_attention_dim=TEXT_WIDTH)
    return module, lambda model: model(latents, 500, text).sample


def vae_decoder(side: int) -> tuple[torch.nn.Module, Run]:
    latents = torch.randn(1, 4, side, side)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    module = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder
    return module, lambda model: model(latents)


PARTS = {"unet": ("UNet, one step", unet), "vae": ("VAE decoder", vae_decoder)}


@torch.no_grad()
def measure(title: str, module: torch.nn.Module, run: Run, rounds: int) -> list[Row]:
    models = {"float32": module.eval()}
    for approach in ("dynamic", "static"):
        models[approach] = copy.deepcopy(module)
        # Only speed is measured, so any scales will do, and smoothing is off.
        config = inc.PostTrainingQuantConfig(approach=approach, domain="cv")
        convert(models[approach], config.resolve(), run if approach == "static" else None)
    models["float32, channels last"] = copy.deepcopy(module).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    seconds = best_seconds({name: partial(seconds_of, run, model) for name, model in models.items()}, rounds)
    fastest_float = min(value for name, value in seconds.items() if name.startswith("float32"))
    return [
        {
            "Part": title,
            "Type": name,
            "Tensors, MB": f"{memory_footprint(models[name]) / 1e6:,.0f}",
            "Seconds": f"{seconds[name]:.2f}",
            "Against the faster float32": f"{fastest_float / seconds[name]:.2f} x",
        }
        for name in sorted(models, key=lambda name: not name.startswith("float32"))
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("diffusion", rounds=3)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="which to time")
    parser.add_argument("--size", type=at_least(64), default=256, help="an image's side")
    options = parser.parse(arguments)
    parts, side = map(PARTS.__getitem__, options.parts), options.size // PIXELS_A_LATENT
    print(f"{machine()}, an image of {options.size} x {options.size}.")
    print_table(row for title, make in parts for row in measure(title, *make(side), options.rounds))


if __name__ == "__main__":
    main()
