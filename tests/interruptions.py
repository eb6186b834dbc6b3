"""Stopping a save in front of each change that it makes to the names on disk."""

import os
import shutil
from contextlib import contextmanager

import pytest

CHANGES = ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir")


@contextmanager
def before_each_change(act):
    busy = []

    def watched(change):
        def run(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    act()
                finally:
                    busy.clear()
            return change(*args, **kwargs)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def states_during(save, folder, scratch):
    """Copies of `folder` in `scratch`: what a kill would leave at each step of `save()`, and its result."""
    states = []

    def copy():
        states.append(shutil.copytree(folder, scratch / f"state-{len(states)}", symlinks=True))

    with before_each_change(copy):
        save()
    copy()
    return states


def is_interrupted(save, step):
    """Presses Ctrl-C at that step. False if `save()` ends before."""
    steps = iter(range(10**6))

    def press():
        if next(steps) == step:
            raise KeyboardInterrupt

    try:
        with before_each_change(press):
            save()
    except KeyboardInterrupt:
        return True
    return False
