"""Tries the device of a spec file, and prints its name and models as JSON. A script, whose end frees the device."""

import json
import runpy
import sys

import torch

if __name__ == "__main__":
    spec = runpy.run_path(sys.argv[1])
    device, count = spec["DEVICE_NAME"], spec["DEVICE_COUNT_FN"]()
    if count == 0:
        sys.exit(f"torch {torch.__version__} finds no {device} device")
    torch.ones(1, device=device).add(1).item()
    models = [] if device == "cpu" else [torch.get_device_module(device).get_device_name(i) for i in range(count)]
    print(json.dumps([device, models]))
