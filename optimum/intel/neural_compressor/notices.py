"""Telling the user about a slower path: once, with the reason."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("optimum_inc")


@functools.cache
def say_once(message: str) -> None:
    logger.warning("optimum-inc: %s", message)


@contextmanager
def silenced(logger_name: str, words: str = "") -> Iterator[None]:
    """Drops those messages of another library that hold `words`."""
    (other := logging.getLogger(logger_name)).addFilter(passes := lambda record: words not in record.getMessage())
    try:
        yield
    finally:
        other.removeFilter(passes)
