"""Runs the tests on an NVIDIA GPU, as the file that TRANSFORMERS_TEST_DEVICE_SPEC names."""

import torch

DEVICE_NAME = "cuda"
MANUAL_SEED_FN = torch.cuda.manual_seed
EMPTY_CACHE_FN = torch.cuda.empty_cache
DEVICE_COUNT_FN = torch.cuda.device_count
