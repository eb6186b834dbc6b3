"""Makes a static int8 text classifier with optimum-intel and NNCF. Runs in OpenVINO's venv.

python -m benchmarks.conversion.openvino_int8 SOURCE SENTENCES.json FOLDER
"""

import importlib
import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer


def main(source: str, sentences_file: str, folder: str) -> None:
    intel = importlib.import_module("optimum.intel.openvino")
    sentences = json.loads(Path(sentences_file).read_text())
    model = intel.OVModelForSequenceClassification.from_pretrained(source, export=True, compile=False)
    encoded = AutoTokenizer.from_pretrained(source)(sentences, truncation=True)
    dataset = Dataset.from_dict({name: encoded[name] for name in model.input_names})
    config = intel.OVConfig(quantization_config=intel.OVQuantizationConfig(num_samples=len(sentences)))
    intel.OVQuantizer.from_pretrained(model).quantize(dataset, save_directory=folder, ov_config=config)


if __name__ == "__main__":
    main(*sys.argv[1:])
