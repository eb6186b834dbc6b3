"""The `forward` of the module that loops over an encoder's blocks, and that of a classifier on top of it."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from ...nn.tensor import MatrixTensor
from ..parts import require
from ..planned import PlannedForward, StandIn, is_switched_on
from ..trace import Unsupported
from ..watch import has_hooks, hook_tables
from .stack import NativeStack, Pending, Run, StackPlan

CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForMultipleChoice")
# A classifier's trial needs this many tokens, or their mean might pass for the first.
FEWEST_TOKENS = 3


@dataclass
class Wanted:
    """What a classifier asks of its encoder."""

    first_only: bool
    served: bool = False  # The last block was native.


_wanted: ContextVar[Wanted | None] = ContextVar("wanted", default=None)


def attach_to_encoders(model: Any) -> None:
    found = list(_stacks(model, model))
    for owner, stack, pretrained in found:
        stack.__class__ = NativeStack
        owner.forward = forward = EncoderForward(owner, pretrained)
        if is_switched_on():
            forward.current_plan()
    is_classifier = type(model).__name__.endswith(CLASSIFIERS) and type(model).__module__.startswith("transformers.")
    if len(found) == 1 and is_classifier and "forward" not in vars(model):
        model.forward = ClassifierForward(model)


def _stacks(module: Any, pretrained: Any) -> Iterator[tuple[Any, nn.ModuleList, Any]]:
    """Each list of encoder blocks, with its owner and the nearest Transformers model."""
    if isinstance(module, PreTrainedModel):
        pretrained = module
    lists = [child for child in module.children() if type(child) is nn.ModuleList and _holds_encoder_blocks(child)]
    if len(lists) == 1 and "forward" not in vars(module) and not getattr(pretrained.config, "is_decoder", False):
        yield module, lists[0], pretrained
    elif not lists:
        for child in module.children():
            yield from _stacks(child, pretrained)


def _holds_encoder_blocks(blocks: nn.ModuleList) -> bool:
    modules = list(blocks.modules())
    attends = any("Attention" in type(module).__name__ for module in modules)
    decodes = any(getattr(module, "is_causal", False) or getattr(module, "is_decoder", False) for module in modules)
    return attends and not decodes and any(isinstance(weight, MatrixTensor) for weight in blocks.parameters())


class EncoderForward(PlannedForward):
    def __init__(self, owner: Any, pretrained: Any) -> None:
        super().__init__(owner)
        self.pretrained = pretrained

    def __reduce__(self) -> tuple[Any, ...]:
        return EncoderForward, (self.model, self.pretrained)

    def make_plan(self) -> StackPlan:
        stacks = [child for child in self.model.children() if type(child) is NativeStack]
        require(len(stacks) == 1, "its list of blocks has been replaced")
        plan = StackPlan(stacks[0])
        # A model with attention of its own may change it with the length, which no short probe would show.
        require(self.pretrained._supports_sdpa, "it has attention of its own")
        return plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        general = partial(self.__wrapped__, *args, **kwargs)
        if torch.compiler.is_compiling() or not is_switched_on():
            return general()
        plan: Any = "it is in training mode" if self.model.training else self.current_plan()
        given = {
            name: value
            for name, value in dict(zip(self.names, args, strict=False), **kwargs).items()
            if value is not None
        }
        reason = plan if isinstance(plan, str) else self.common_obstacle(given, self.pretrained.config)
        if not reason:
            try:
                wanted = _wanted.get() or Wanted(first_only=False)
                result = plan.call(general, wanted.first_only)
                require(
                    not any(isinstance(leaf, Pending) for leaf in tree_leaves(result)), "it keeps every block's states"
                )
                wanted.served = isinstance(plan.items[-1], Run)
                if plan.obstacle:
                    self.say_slow(plan.obstacle, partly=True)
                return result
            except Unsupported as obstacle:
                reason = str(obstacle)
            except (TypeError, AttributeError, IndexError):  # If the input is at fault, this is raised again below.
                reason = "it uses its blocks for more than one plain loop"
        result = general()
        self.say_slow(reason)
        return result


class ClassifierForward(StandIn):
    """A head that reads only the first token spares the last block most of its work. The first call tries that."""

    reads_first_only: bool | None = None
    hooks: list[dict[int, Any]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(self.__wrapped__, *args, **kwargs)
        if torch.compiler.is_compiling() or self.reads_first_only is False or self.model.training:
            return run()
        if self.hooks is None:
            self.hooks = hook_tables(self.model)
        if torch.is_grad_enabled() or torch.jit.is_tracing() or has_hooks(self.hooks) or not is_switched_on():
            return run()
        if self.reads_first_only:
            return _wanting(Wanted(first_only=True), run)
        whole = _wanting(wanted := Wanted(first_only=False), run)
        given = dict(zip(self.names, args, strict=False), **kwargs)
        texts = [given[name] for name in ("attention_mask", "input_ids") if given.get(name) is not None]
        is_long = (
            "pixel_values" in given or min((each.ne(0).sum(-1).max() for each in texts), default=0) >= FEWEST_TOKENS
        )
        if wanted.served and is_long:
            self.reads_first_only = _gives_the_same(run, whole)
        return whole


def _wanting(wanted: Wanted, run: Callable[[], Any]) -> Any:
    token = _wanted.set(wanted)
    try:
        return run()
    finally:
        _wanted.reset(token)


def _gives_the_same(run: Callable[[], Any], whole: Any) -> bool:
    try:
        pairs = list(zip(tree_leaves(_wanting(Wanted(first_only=True), run)), tree_leaves(whole), strict=True))
        return all(ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)
    except Exception:  # A head that wants more tokens can fail in any way.
        return False
