"""A tiny random Stable Diffusion."""

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel

from tests.tiny import tiny_tokenizer


def tiny_pipeline():
    """Just wide enough for int8 convolutions."""
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length = 16
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return diffusers.StableDiffusionPipeline(
            unet=diffusers.UNet2DConditionModel(
                sample_size=8,
                block_out_channels=(32, 64),
                layers_per_block=1,
                down_block_types=("DownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "UpBlock2D"),
                cross_attention_dim=32,
                norm_num_groups=8,
            ),
            vae=diffusers.AutoencoderKL(
                block_out_channels=(32, 32),
                down_block_types=("DownEncoderBlock2D",) * 2,
                up_block_types=("UpDecoderBlock2D",) * 2,
                norm_num_groups=8,
            ),
            text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=len(tokenizer), **sizes, **special)),
            tokenizer=tokenizer,
            scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.005),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
