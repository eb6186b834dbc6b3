"""Quantizes Whisper or wav2vec 2.0 to int8, and transcribes clips that calibration did not hear, beside float32.

python examples/speech_recognition.py openai/whisper-tiny whisper-int8 --dataset folder-of-wav-files

To read sound from the Hub, the `datasets` library needs `pip install "datasets[audio]"`. Wave files need nothing.
"""

import argparse

import numpy as np
from transformers import AutoConfig, pipeline

from optimum.intel.neural_compressor import (
    INCModelForCTC,
    INCModelForSpeechSeq2Seq,
    INCQuantizer,
    PostTrainingQuantConfig,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a model's name on the Hub")
parser.add_argument("output", help="the folder to write")
parser.add_argument("--dataset", required=True, help="a Hub name with the column audio, or a folder of wave files")
parser.add_argument("--dataset-config", help="which part of a dataset on the Hub")
parser.add_argument("--split", default="train", help="which split of a dataset on the Hub")
parser.add_argument("--approach", choices=["static", "dynamic"], default="dynamic")
parser.add_argument("--num-samples", type=int, default=16, help="half calibrate, and the others are transcribed")
parser.add_argument("--max-new-tokens", type=int, default=128, help="the most that Whisper writes for a clip")
args = parser.parse_args()

generates = AutoConfig.from_pretrained(args.model).is_encoder_decoder
model_class = INCModelForSpeechSeq2Seq if generates else INCModelForCTC
options = {"max_new_tokens": args.max_new_tokens, "num_beams": 1} if generates else {}
quantizer = INCQuantizer.from_pretrained(model_class.from_pretrained(args.model))
clips = quantizer.get_calibration_dataset(args.dataset, args.num_samples, args.dataset_config, args.split)
clips = clips.train_test_split(train_size=0.5, shuffle=False)

# The model's own feature extractor prepares the clips, and is saved with it.
quantizer.quantize(PostTrainingQuantConfig(approach=args.approach), args.output, calibration_dataset=clips["train"])

for name, folder in {"float32": args.model, "int8": args.output}.items():
    transcribe = pipeline("automatic-speech-recognition", folder, device="cpu")
    for audio in clips["test"]["audio"]:
        # The pipeline would need torchaudio to change the rate.
        samples, step = audio["array"], audio["sampling_rate"] / transcribe.feature_extractor.sampling_rate
        samples = np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)
        print(f"{name}: {transcribe(samples.astype(np.float32), **options)['text']}")
