"""Giving a model the native path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import decoding
from .encoder.forward import attach_to_encoders
from .encoder.stack import NativeStack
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
    """For a while. A language model that fails the probe is left as it is, and says nothing."""
    plain = {module: type(module) for module in model.modules() if "forward" not in vars(module)}
    try:
        attach(model)
        forward = model.forward
        is_ours = model in plain and isinstance(forward, NativeForward)
        if is_ours and not (is_switched_on() and isinstance(forward.current_plan(), Plan)):
            del model.forward
        yield
    finally:
        for module, module_class in plain.items():
            vars(module).pop("forward", None)
            if type(module) is NativeStack:
                module.__class__ = module_class
