"""Runs the tests on an Intel GPU, as the file that TRANSFORMERS_TEST_DEVICE_SPEC names."""

import torch

DEVICE_NAME = "xpu"
MANUAL_SEED_FN = torch.xpu.manual_seed
EMPTY_CACHE_FN = torch.xpu.empty_cache
DEVICE_COUNT_FN = torch.xpu.device_count
