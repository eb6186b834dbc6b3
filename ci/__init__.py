"""Runs Transformers' tests and ours on a device, and holds them against baselines. Needs only the standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class Refusal(Exception):
    """What was asked for can't be done. The message is all that the user needs to see."""
