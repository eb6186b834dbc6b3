"""Refusing a name that nothing has, and suggesting the nearest."""

import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Any, TypeVar, cast

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])


def nearest(name: Any, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(str(name).lower(), list(known), 1, cutoff)), None)


def suggestion(name: Any, known: Collection[str]) -> str:
    """The end of a message about `name`."""
    found = nearest(name, known)
    return f"did you mean {found!r}?" if found else f"use one of {', '.join(known)}."


def refuse_unknown(called: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{called} has no argument {name!r}: {suggestion(name, known)}")


def checks_keywords(cls: Class) -> Class:
    """Python's own error names the base class that a keyword ended up in, which the user may never have heard of."""
    initialize = vars(cls)["__init__"]

    @wraps(initialize)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
        bases = type(self).__mro__
        refuse_unknown(type(self).__name__, kwargs, _keywords(bases[bases.index(cls) :]))
        initialize(self, *args, **kwargs)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def suggests_keywords(function: Function) -> Function:
    """The same for a function or a method that takes no `**kwargs`."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        refuse_unknown(function.__qualname__, kwargs, known)
        return function(*args, **kwargs)

    return cast(Function, checked)


def _keywords(classes: Iterable[type]) -> list[str]:
    """Of each constructor, up to the first that passes no `**kwargs` on."""
    names = []
    for initialize in (vars(each)["__init__"] for each in classes if "__init__" in vars(each)):
        parameters = list(inspect.signature(initialize).parameters.values())[1:]
        names += [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return list(dict.fromkeys(names))
