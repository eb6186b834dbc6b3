"""Telling the user about a slower path: once, with the reason."""

import functools
import logging

logger = logging.getLogger("optimum_inc")


@functools.cache
def say_once(message: str) -> None:
    logger.warning("optimum-inc: %s", message)
