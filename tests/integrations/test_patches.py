import importlib
import inspect
from types import SimpleNamespace

import pytest
from transformers.quantizers import auto

import _optimum_inc_hook
from optimum.intel.neural_compressor.integrations import patches
from optimum.intel.neural_compressor.integrations.patches import PATCHES, Patch

ROWS = [pytest.param(name, patch, id=patch.target) for name in PATCHES for patch in PATCHES[name]]


def layers(function):
    """The code of a function and of each that it wraps."""
    function = getattr(function, "__func__", function)
    return [function.__code__, *(layers(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


@pytest.mark.parametrize(("module", "patch"), ROWS)
def test_the_target_of_each_patch_still_exists_and_is_wrapped_once(module, patch):
    owners = patch.owners(importlib.import_module(module))
    assert owners
    for owner in owners:
        target = vars(owner)[patch.target.rpartition(".")[2]]
        assert [code.co_filename for code in layers(target)].count(patches.__file__) == 1


def test_the_hook_wraps_the_two_look_ups_that_come_before_the_package():
    for function in (auto.get_hf_quantizer, inspect.unwrap(auto.AutoQuantizationConfig.from_dict)):
        assert function.__code__.co_filename == _optimum_inc_hook.__file__


def test_a_target_that_is_gone_is_named_with_its_reason_and_the_others_are_wrapped(monkeypatch, notices):
    rows = [Patch("Gone*.run", print, "it is slow"), Patch("double", lambda stock, x: stock(x) + 1, "it is short")]
    monkeypatch.setitem(PATCHES, "library", rows)
    patches._patch("library", library := SimpleNamespace(double=lambda x: 2 * x))
    assert library.double(3) == 7
    assert notices() == ["optimum-inc: this version has no library.Gone*.run, which is wrapped because it is slow."]
