import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.checkpoint import folder as folders
from optimum.intel.neural_compressor.checkpoint import writer
from tests.damage import change_json
from tests.interruptions import states_during
from tests.tiny import logits_of

load = INCModelForCausalLM.from_pretrained


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("name", ["saved", "new", "deep/er/new"])
def test_a_save_that_fails_changes_nothing(name, error, model, folder, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise error

    before = contents(tmp_path)
    monkeypatch.setattr(writer, "save_file", fail)
    with pytest.raises(error):
        model.save_pretrained(tmp_path / name)
    assert contents(tmp_path) == before


def test_the_old_folder_is_whole_until_the_new_one_is(folder):
    before = contents(folder)
    with folders.replacing(folder, 0) as draft:
        (draft.folder / "config.json").write_text("new")
        draft.facts = {"card": {"origin": {}}}
        assert before.items() <= contents(folder).items()
    assert (folder / "config.json").read_text() == "new"


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_save_leaves_a_model_that_loads_and_blocks_no_save(links, quantized, tmp_path):
    old, new, folder = quantized(), quantized(bits=8), tmp_path / "run" / "out"
    old.save_pretrained(folder)
    states = states_during(lambda: new.save_pretrained(folder, max_shard_size="90KB"), folder.parent, tmp_path)
    expected, seen = {4: logits_of(old), 8: logits_of(new)}, []
    for state in [*states[:-1:4], states[-1]]:
        shutil.copytree(state, again := state.with_suffix(".again"), symlinks=True)
        seen.append((loaded := load(state / "out")).quantization_config.bits)
        assert torch.equal(logits_of(loaded), expected[seen[-1]])
        old.save_pretrained(again / "out")
        assert os.listdir(again) == ["out"] and contents(again / "out") == contents(states[0] / "out")
    assert seen == sorted(seen) and set(seen) == {4, 8}


def test_saving_again_leaves_the_users_files_themselves_in_place(links, quantized, folder, tmp_path):
    (folder / "NOTES.md").write_text("mine")
    (folder / "NOTES.md").chmod(0o400)
    (folder / "notes").mkdir()
    (folder / "notes" / "config.json").write_text("mine too")
    (folder / "model_best.safetensors").write_text("mine as well")
    (folder / "link").symlink_to("NOTES.md")
    folder.chmod(0o700)
    paths = [folder / name for name in ("", "NOTES.md", "notes/config.json", "model_best.safetensors", "link")]
    before, old = [path.lstat()[:2] for path in paths], (folder / "model.safetensors").read_bytes()
    with (folder / "run.log").open("w") as log:
        quantized(bits=8).save_pretrained(folder)
        log.write("after")
    assert (folder / "model.safetensors").read_bytes() != old
    assert [path.lstat()[:2] for path in paths] == before and (folder / "run.log").read_text() == "after"
    assert not (folder / "tokenizer.json").exists()  # It was the other model's.
    assert os.listdir(tmp_path) == [folder.name]


def test_a_folder_that_holds_no_model_takes_one(model, tmp_path, monkeypatch):
    (tmp_path / "thesis.txt").write_text("mine")
    model.config.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    model.save_pretrained(".")
    assert torch.equal(logits_of(load(".")), logits_of(model)) and Path("thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "inc_config.json", "model.safetensors", "model_index.json"])
def test_a_file_of_the_users_that_has_one_of_our_names_is_not_replaced(name, model, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match="that optimum-inc did not"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == {Path(name): b"{}"}


def test_a_list_of_files_that_leads_out_of_the_folder_removes_nothing(model, folder, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    names = ["../mine.txt", str(tmp_path / "mine.txt"), ".."]
    change_json(folder / "inc_config.json", lambda facts: facts.update(files=names, checksums=dict.fromkeys(names, "")))
    model.save_pretrained(folder)
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_a_link_to_a_folder_stays_a_link(model, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    model.save_pretrained(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (folder / "model.safetensors").exists()


def test_a_full_disk_is_found_before_writing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(OSError, match="MB free"):
        model.save_pretrained(tmp_path / "out")
    assert not os.listdir(tmp_path)
