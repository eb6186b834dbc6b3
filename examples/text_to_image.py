"""Quantizes a Stable Diffusion pipeline to int8, saves it, loads it again and draws a picture.

python examples/text_to_image.py segmind/tiny-sd sd-int8 --prompts prompts.txt
python examples/text_to_image.py segmind/tiny-sd sd-int8 --prompts Gustavosta/Stable-Diffusion-Prompts --column Prompt
"""

import argparse
from pathlib import Path

import torch
from datasets import load_dataset

from optimum.intel.neural_compressor import INCStableDiffusionPipeline, PostTrainingQuantConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a pipeline's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--prompts", required=True, help="a dataset on the Hub, or a txt, csv, json or parquet file")
parser.add_argument("--column", default="text", help="the column that holds the prompts")
parser.add_argument("--num-samples", type=int, default=8, help="how many of them to calibrate on")
parser.add_argument("--approach", choices=["static", "dynamic"], default="static")
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--prompt", default="a lighthouse on a cliff at sunset", help="what to draw")
parser.add_argument("--image", default="image.png", help="the file to draw it in")
args = parser.parse_args()

if (path := Path(args.prompts)).is_file():
    kind = {".txt": "text", ".jsonl": "json"}.get(path.suffix, path.suffix[1:])
    dataset = load_dataset(kind, data_files=args.prompts, split="train", streaming=True)
else:
    dataset = load_dataset(args.prompts, split="train", streaming=True)
prompts = [row[args.column] for row in dataset.take(args.num_samples)]

pipeline = INCStableDiffusionPipeline.from_pretrained(args.model, dtype=torch.float32)
pipeline.quantize(PostTrainingQuantConfig(approach=args.approach), prompts, num_inference_steps=args.steps)
print(pipeline.unet.quantization_report)
pipeline.save_pretrained(args.output)

pipeline = INCStableDiffusionPipeline.from_pretrained(args.output)
(image,) = pipeline(args.prompt, num_inference_steps=args.steps, generator=torch.Generator().manual_seed(0)).images
image.save(args.image)
