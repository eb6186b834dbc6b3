"""Giving a model the native path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import decoding
from .encoder.forward import attach_to_encoders
from .forward import NativeForward
from .plan import Plan
from .planned import is_switched_on


def attach(model: Any) -> None:
    """Probes a causal language model, or its encoders. One that fails says why the first time that it runs."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        attach_to_encoders(model)
    elif "forward" not in vars(model):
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
