"""Runs the tests on the CPU, as the file that TRANSFORMERS_TEST_DEVICE_SPEC names."""

import gc

import torch

DEVICE_NAME = "cpu"
MANUAL_SEED_FN = torch.manual_seed
EMPTY_CACHE_FN = gc.collect
DEVICE_COUNT_FN = torch.cpu.device_count
