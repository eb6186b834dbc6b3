"""Loads each folder in the one given with Transformers alone, and stores its logits or its error."""

import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

os.environ["OPTIMUM_INC_AUTOLOAD"] = "0"
root, results = Path(sys.argv[1]), {}
ids = torch.load(root / "ids.pt")
for folder in filter(Path.is_dir, root.iterdir()):
    try:
        with torch.no_grad():
            results[folder.name] = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    except Exception as error:
        results[folder.name] = f"{type(error).__name__}: {error}"
assert "optimum.intel.neural_compressor" not in sys.modules
torch.save(results, root / "results.pt")
