import tarfile

import pytest
import torch

from ci import ROOT
from ci.environment import Environment, gpu_ids
from ci.groups import GROUPS
from ci.results import Result
from ci.running import run_group

pytestmark = pytest.mark.slow

ON_THE_DEVICE = """
def test_the_spec_is_used():
    from transformers.testing_utils import BACKEND_EMPTY_CACHE, torch_device

    assert BACKEND_EMPTY_CACHE[torch_device].__name__ == "collect"
"""


def test_our_group_gets_transformers_spec_and_reports_and_leaves_its_repository_clean(probed_suite):
    (probed_suite.checkout / "conftest.py").unlink()
    probed_suite.write(ON_THE_DEVICE, "tests/devices/test_it.py")
    spec, folder = ROOT / "ci" / "specs" / "cpu.py", probed_suite.results / "ours"
    run_group(GROUPS["ours"], probed_suite.checkout, spec, Environment.probe(spec), probed_suite.results)

    assert Result.read(folder).tests == {"tests/devices/test_it.py::test_the_spec_is_used": ("passed", "")}
    assert f"torch=={torch.__version__}\n" in (folder / "packages.txt").read_text()
    assert "1 passed" in (folder / "pytest.log").read_text()
    with tarfile.open(folder / "reports.tar.gz") as archive:
        assert b"1 passed" in archive.extractfile("ours/stats.txt").read()
    assert [path.name for path in probed_suite.checkout.glob("[!.]*")] == ["tests"]


@pytest.mark.skipif(torch.xpu.is_available(), reason="there is an XPU")
def test_a_missing_device_is_refused_before_any_test(probed_suite):
    probed_suite.write("def test_a(): pass")
    status, said = probed_suite.run(spec="xpu")
    assert status == 2
    assert "finds no xpu device" in said
    assert not probed_suite.results.exists()


def test_each_group_runs_its_own_tests(suite):
    suite.write("def test_top(): pass")
    suite.write("def test_backbone(): pass\ndef test_head(): pass", "tests/models/test_model.py")
    groups = {"top": ["test_top"], "models": ["test_backbone", "test_head"], "backbone": ["test_backbone"]}
    suite.run(groups=groups)
    ran = {name: [test.split("::")[1] for test in Result.read(suite.results / name).tests] for name in groups}
    assert ran == groups


def test_a_folder_that_is_no_result_is_not_emptied(suite):
    suite.write("def test_a(): pass")
    (suite.results / "top").mkdir(parents=True)
    (suite.results / "top" / "notes.txt").write_text("mine")
    assert suite.run()[0] == 2
    assert (suite.results / "top" / "notes.txt").read_text() == "mine"


def test_gpu_ids_are_those_of_the_render_nodes(tmp_path):
    for node in ("card0", "renderD128"):
        (tmp_path / node / "device").mkdir(parents=True)
        (tmp_path / node / "device" / "vendor").write_text("0x8086\n")
        (tmp_path / node / "device" / "device").write_text("0x0bda\n")
    assert gpu_ids(tmp_path) == ["renderD128 0x8086:0x0bda"]
