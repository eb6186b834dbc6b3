"""Block-by-block replay.

Each batch runs the model's own forward pass, as a coroutine that stops in front of each block. So every block gets
exactly the mask, positions and shared state that the model would give it, whatever the architecture, and between
blocks a batch holds little more than its hidden states.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn
from transformers import Cache

from .probe import run
from .sites import Site


@dataclass
class _Call:
    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def group_by_block(model: nn.Module, sites: list[Site]) -> dict[nn.Module, list[Site]]:
    """A block is an item of an outermost list of modules. A layer outside any list is a block by itself."""
    blocks: dict[nn.Module, list[Site]] = {}
    for site in sites:
        module = model
        for step in site.names[0].split(".")[:-1]:
            parent, module = module, module.get_submodule(step)
            if isinstance(parent, nn.ModuleList) and not isinstance(module, nn.ModuleList):
                break
        blocks.setdefault(module, []).append(site)
    return blocks


def replay(
    model: nn.Module, blocks: list[nn.Module], batches: list[torch.Tensor]
) -> Iterator[tuple[nn.Module, Callable[[], None]]]:
    """Yields each block that the batches reach, with a function that runs it on all of them, as often as needed.

    What the caller does to a block before taking the next one shapes the inputs of the later ones.
    """
    waiting, driver = list(blocks), getcurrent()

    def stop(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if block in waiting and getcurrent() is not driver:
            driver.switch(_Call(block, args, kwargs))

    hooks = [block.register_forward_pre_hook(stop, with_kwargs=True, prepend=True) for block in blocks]
    passes = [greenlet(partial(run, model, batch)) for batch in batches]
    try:
        calls: list[_Call | None] = [forward.switch() for forward in passes]
        while reached := {call.block for call in calls if call}:
            block = min(reached, key=waiting.index)
            here = [index for index, call in enumerate(calls) if call and call.block is block]
            yield block, partial(_repeat, calls, here)
            waiting.remove(block)
            if not waiting:
                return  # The head's logits are large, and of no use.
            for index in here:
                calls[index] = passes[index].switch()
    finally:
        for hook in hooks:
            hook.remove()
        for forward in passes:
            forward.throw()


def _repeat(calls: list[Any], indices: list[int]) -> None:
    for call in map(calls.__getitem__, indices):
        # Some blocks add to their input in place, and some models keep a cache even when told not to.
        args = (arg.clone() if isinstance(arg, torch.Tensor) else _own_cache(arg) for arg in call.args)
        call.block(*args, **{name: _own_cache(value) for name, value in call.kwargs.items()})


def _own_cache(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, Cache) else value
