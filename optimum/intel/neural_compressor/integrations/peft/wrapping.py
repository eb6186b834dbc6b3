"""The functions of peft that are wrapped, once it is imported. Each passes other models through."""

import functools
from collections.abc import Callable
from typing import Any

from . import injection, merging, tensors


def wrap_peft(peft: Any) -> None:
    tuners = peft.tuners.tuners_utils
    _wrap(tuners.BaseTuner, inject_adapter=injection.inject_adapter)
    _wrap(peft.tuners.lora.ParamWrapper, __init__=injection.adapt_parameter)
    _wrap(peft.utils.other.ModulesToSaveWrapper, update=injection.copy_to_train)
    _wrap(
        tuners.BaseTuner,
        merge_and_unload=merging.merge_and_unload,
        merge_adapter=merging.merge_adapter,
        unload=merging.unload,
    )
    for module in (peft, peft.utils, peft.peft_model):
        _wrap(module, get_peft_model_state_dict=tensors.adapter_tensors)
    for layer in _family(tuners.BaseTunerLayer):
        _wrap(layer, merge=merging.merge_layer, unmerge=merging.unmerge_layer)


def _family(parent: type) -> set[type]:
    return {parent}.union(*map(_family, parent.__subclasses__()))


def _wrap(owner: Any, **wrappers: Callable[..., Any]) -> None:
    """A wrapper is given peft's method, then its arguments. Inherited methods are wrapped where they are defined."""
    for name in wrappers.keys() & vars(owner).keys():
        setattr(owner, name, _method(wrappers[name], vars(owner)[name]))


def _method(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return method
