"""Giving a model the native path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import decoding
from .forward import NativeForward, is_switched_on
from .plan import Plan


def attach(model: Any) -> None:
    """Probes a causal language model. If it fails, the model says why the first time that it runs."""
    if model.can_generate() and not model.config.is_encoder_decoder and "forward" not in vars(model):
        decoding.install()
        model.forward = NativeForward(model)
        if is_switched_on():
            model.forward.current_plan()


@contextmanager
def attached(model: Any) -> Iterator[None]:
    """For a while, and only if the model passes the probe."""
    forward = NativeForward(model)
    usable = "forward" not in vars(model) and is_switched_on() and isinstance(forward.current_plan(), Plan)
    if usable:
        decoding.install()
        model.forward = forward
    try:
        yield
    finally:
        if usable:
            del model.forward
