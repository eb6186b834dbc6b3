"""Living in Optimum's namespace. Imports only show their cost and order in a new process."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import _optimum_inc_hook
from tests.tiny import logits_of, token_ids


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_a_new_process_imports_from_optimum_intel_and_gets_the_same_logits(quantized, tmp_path):
    model = quantized()
    model.save_pretrained(tmp_path / "model")
    torch.save(token_ids(), tmp_path / "ids.pt")
    program = f"""
import torch
from optimum.intel import INCModelForCausalLM, INCQuantizer, INCWeightQuantizationConfig
torch.set_grad_enabled(False)
torch.set_num_threads({torch.get_num_threads()})
torch.save(INCModelForCausalLM.from_pretrained("model")(torch.load("ids.pt")).logits, "logits.pt")
"""
    run(sys.executable, "-c", program, cwd=tmp_path)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits_of(model))


def test_registering_the_commands_imports_nothing_heavy(tmp_path):
    program = "import sys, optimum.commands.register.register_optimum_inc; print(*sys.modules)"
    assert not {"torch", "transformers", "optimum.intel"} & set(
        run(sys.executable, "-c", program, cwd=tmp_path).split()
    )


def test_optimum_cli_lists_inc_beside_its_other_commands(tmp_path):
    usage = run(Path(sys.executable).with_name("optimum-cli"), "--help", cwd=tmp_path)
    assert {"inc", "export", "env"} <= set(usage.split())


def test_a_name_that_optimum_intel_lacks_is_still_an_import_error():
    with pytest.raises(ImportError, match="INCNothing"):
        from optimum.intel import INCNothing  # noqa: F401


def test_an_old_optimum_intel_is_told_to_upgrade(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [SimpleNamespace(version="1.27.0")])
    with pytest.raises(ImportError, match=r"1\.27\.0.*Upgrade"):
        _optimum_inc_hook._Finder.find_spec(_optimum_inc_hook.PACKAGE)
