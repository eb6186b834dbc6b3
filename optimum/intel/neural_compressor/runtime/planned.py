"""A stand-in for a module's `forward` that keeps a plan for native code, and renews it when the module changes."""

import inspect
import os
import threading
from typing import Any

import torch

from ..kernels import library
from ..kernels.native import native_obstacle
from ..nn.layers import has_adapters
from ..notices import say_once
from .trace import Unsupported
from .watch import Watch, has_hooks, hook_tables

SWITCH = "OPTIMUM_INC_RUNTIME"
ON_GPU = "it is on a GPU"
EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")

_planning = threading.RLock()


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) != "0" and not native_obstacle() and library.load().isa != "scalar"


class StandIn:
    def __init__(self, model: Any) -> None:
        self.model = model
        # Transformers reads the signature to learn what a model takes.
        self.__wrapped__ = type(model).forward.__get__(model)
        self.__signature__ = inspect.signature(self.__wrapped__)
        self.names = list(self.__signature__.parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # A copy makes its own plan.


class PlannedForward(StandIn):
    state: tuple[Any, Watch, list[dict[int, Any]]] | None = None

    def make_plan(self) -> Any:
        """It has `parts`. Raises `Unsupported`."""
        raise NotImplementedError

    def current_plan(self) -> Any:
        """Or a string that says why there is none."""
        with _planning:  # The probe's own hooks must not be seen by another thread.
            state = self.state
            current = state is not None and state[1].is_current()
            if has_hooks(state[2] if state and current else hook_tables(self.model)):
                return "it has hooks"
            return state[0] if state and current else self._replan()

    def _replan(self) -> Any:
        if not all(parameter.is_cpu for parameter in self.model.parameters()):
            self.state = ON_GPU, Watch(self.model, []), hook_tables(self.model)
            return ON_GPU
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                # peft switches adapters by flags, which a watch does not see.
                plan = "it has adapters: merge_and_unload() ends that" if has_adapters(self.model) else self.make_plan()
            except Unsupported as reason:
                plan = str(reason)
            except Exception as error:  # An unknown architecture can fail the probe in any way, and still work.
                plan = f"the probe failed with {error!r}"
            parameters = [] if isinstance(plan, str) else plan.parts.parameters
            self.state = plan, Watch(self.model, parameters), hook_tables(self.model)
            return plan

    def common_obstacle(self, given: dict[str, Any], config: Any) -> str | None:
        """Takes the requests for extra outputs out of `given`."""
        if torch.is_grad_enabled() and any(
            getattr(tensor, "requires_grad", False) for tensor in (*self.model.parameters(), *given.values())
        ):
            return "gradients are on: call it under torch.no_grad()"
        settings = vars(config)
        for name in EXTRA_OUTPUTS:
            asked = given.pop(name, settings.get(name) or settings.get(f"_{name}"))
            if asked is not None and asked is not False:  # 0 may be the index of a hidden state.
                return f"{name} is set"
        return "it is being traced" if torch.jit.is_tracing() else None

    def say_slow(self, reason: str, partly: bool = False) -> None:
        if reason == ON_GPU:  # There is no faster path there.
            return
        subject = "a part of " * partly + type(self.model).__name__
        say_once(f"{subject} runs layer by layer, which is slower, because {reason}.")
