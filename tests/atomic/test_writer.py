import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from optimum.intel.neural_compressor.atomic import (
    PREFIX,
    files_in,
    locked,
    put_in_place,
    recover,
    replacing_file,
    staged_folder,
)
from tests.interruptions import is_interrupted, states_during

MINE = {"log.txt": "mine", "part/notes.txt": "mine"}
OLD = {"config.json": "old", "weights": "old", "part/config.json": "old", "gone/stale": "old"}
NEW = {"config.json": "new", "weights": "new", "part/config.json": "new", "added/file": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save(folder):
    with staged_folder(folder) as staged:
        put_in_place(fill(staged, NEW), folder, OLD.keys() - NEW.keys())


def read(folder):
    """What a loader sees."""
    names = [name for name in files_in(folder) if not name.startswith(PREFIX) and (folder / name).exists()]
    return {name: (folder / name).read_text() for name in names}


def test_a_kill_at_any_step_leaves_the_old_files_or_the_new(links, tmp_path):
    folder = fill(tmp_path / "run" / "out", OLD | MINE)
    states = states_during(lambda: save(folder), folder.parent, tmp_path)
    assert read(states[0] / "out") == OLD | MINE and read(states[-1] / "out") == NEW | MINE
    for state in states:
        seen = read(state / "out")
        assert seen in (OLD | MINE, NEW | MINE) or (not links and "config.json" not in seen)
        recover(state / "out")
        assert read(state / "out") in (OLD | MINE, NEW | MINE)
        save(state / "out")
        assert files_in(state) == sorted(f"out/{name}" for name in NEW | MINE) and read(state / "out") == NEW | MINE


def test_ctrl_c_at_any_step_leaves_the_old_files_or_the_new(links, tmp_path):
    for step in itertools.count():
        folder = fill(tmp_path / str(step) / "out", OLD | MINE)
        was_stopped = is_interrupted(lambda: save(folder), step)  # noqa: B023
        assert read(folder) in (OLD | MINE, NEW | MINE) and not any(path.is_symlink() for path in folder.iterdir())
        save(folder)
        if not was_stopped:
            break
    assert step > 20


def test_a_new_folder_appears_whole_or_not_at_all(tmp_path):
    (run := tmp_path / "run").mkdir()
    for state in states_during(lambda: save(run / "out"), run, tmp_path):
        assert not (state / "out").exists() or read(state / "out") == NEW
        save(state / "out")
        assert os.listdir(state) == ["out"]


def test_a_link_is_replaced_and_what_it_points_to_stays(links, tmp_path):
    fill(tmp_path, {"blob": "old", "out/config.json": "old"})
    (tmp_path / "out/weights").symlink_to("../blob")
    save(tmp_path / "out")
    assert read(tmp_path / "out") == NEW and (tmp_path / "blob").read_text() == "old"


def test_nothing_is_written_through_a_link_to_another_folder(tmp_path):
    fill(tmp_path, before := {"other/config.json": "other", "out/config.json": "old"})
    (tmp_path / "out/part").symlink_to("../other")
    with pytest.raises(FileExistsError, match="part is a link"):
        save(tmp_path / "out")
    assert read(tmp_path) == before


def test_a_file_is_replaced_whole_and_keeps_its_mode(tmp_path):
    (path := fill(tmp_path, {"file": "old"}) / "file").chmod(0o600)
    with pytest.raises(KeyboardInterrupt), replacing_file(path) as staged:
        staged.write_text("ha")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with replacing_file(path) as staged:
        staged.write_text("new")
    assert path.read_text() == "new" and path.stat().st_mode & 0o777 == 0o600 and os.listdir(tmp_path) == ["file"]


def test_two_saves_at_once_take_turns(tmp_path):
    def save_all(text):
        with staged_folder(tmp_path / "out") as staged:
            put_in_place(fill(staged, dict.fromkeys(NEW, text)), tmp_path / "out")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_all, "abcdefgh"))
    assert read(tmp_path / "out").keys() == NEW.keys() and len(set(read(tmp_path / "out").values())) == 1


HOLDER = """
import sys
from optimum.intel.neural_compressor.atomic import locked
with locked(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_a_lock_holds_under_any_name_of_the_output_until_its_process_is_killed(tmp_path):
    (tmp_path / "link").symlink_to("out")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "out"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError, match="Another run is writing"), locked(tmp_path / "link"):
            pass
        holder.send_signal(signal.SIGKILL)
    with locked(tmp_path / "out"):
        pass
    assert os.listdir(tmp_path) == ["link"]
