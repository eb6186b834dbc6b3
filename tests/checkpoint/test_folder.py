import os
import shutil
from types import SimpleNamespace

import pytest

from optimum.intel.neural_compressor.checkpoint import folder as folders
from optimum.intel.neural_compressor.checkpoint import writer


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
    with folders.replacing(folder, 0) as staged:
        (staged / "config.json").write_text("new")
        assert contents(folder) == before
    assert (folder / "config.json").read_text() == "new"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_saving_again_keeps_what_the_user_added(can_exchange, quantized, folder, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(folders, "RENAME_EXCHANGE", -1)
    (folder / "NOTES.md").write_text("mine")
    (folder / "notes").mkdir()
    (folder / "notes" / "config.json").write_text("mine too")
    (folder / "link").symlink_to("NOTES.md")
    old = (folder / "model.safetensors").read_bytes()
    quantized(bits=8).save_pretrained(folder)
    assert (folder / "model.safetensors").read_bytes() != old
    assert (folder / "link").is_symlink() and (folder / "link").read_text() == "mine"
    assert (folder / "notes" / "config.json").read_text() == "mine too"
    assert not (folder / "tokenizer.json").exists()  # It was the other model's.
    assert os.listdir(tmp_path) == [folder.name]


@pytest.mark.parametrize("name", ["thesis.txt", "config.json", "inc_config.json"])
def test_a_folder_that_is_not_ours_is_refused(name, model, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match="did not save"):
        model.save_pretrained(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_a_link_to_a_folder_stays_a_link(model, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    model.save_pretrained(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (folder / "model.safetensors").exists()


def test_the_working_folder_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="working folder"):
        model.save_pretrained(".")


def test_a_full_disk_is_found_before_writing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(OSError, match="MB free"):
        model.save_pretrained(tmp_path / "out")
    assert not os.listdir(tmp_path)
