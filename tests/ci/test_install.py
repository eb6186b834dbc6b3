from pathlib import Path

import pytest

from ci import install
from ci.__main__ import main


@pytest.fixture
def installing(tmp_path, monkeypatch):
    """Runs `install` with real git on a repository of our own, and gives what pip was asked for."""
    repository, asked = tmp_path / "repository", []
    install.git("init", "--quiet", "--initial-branch=main", str(repository))
    git = ["-C", str(repository), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for version in ("4.47.0", "5.9.0", "5.10.0", "5.11.0rc1", "unreleased"):
        (repository / "version").write_text(version)
        (repository / "setup.py").write_text('["dev-torch", "av==9.2.0"]' if version < "5" else '["av"]')
        install.git(*git, "add", ".")
        install.git(*git, "commit", "--quiet", "-m", version)
        install.git(*git, "tag", f"v{version}")

    def pip_install(*arguments):
        asked.append([Path(word).read_text() if word.endswith("pins.txt") else word for word in arguments])

    monkeypatch.setattr(install, "TRANSFORMERS", str(repository))
    monkeypatch.setattr(install, "pip_install", pip_install)
    monkeypatch.setattr(install.metadata, "version", lambda name: "1.0+xpu")
    return lambda *flags: (main(["install", f"--checkout={tmp_path / 'checkout'}", *flags]), asked)


@pytest.mark.parametrize(
    ("given", "found"), [("", "5.10.0"), ("5.9.0", "5.9.0"), (" v5.9.0", "5.9.0"), ("main", "unreleased")]
)
def test_the_checkout_is_the_version_asked_for_or_the_latest_release(installing, tmp_path, given, found):
    assert installing(f"--transformers={given}")[0] == 0
    assert (tmp_path / "checkout" / "version").read_text() == found


@pytest.mark.parametrize(("version", "extras"), [("4.47.0", "dev-torch,testing,video"), ("5.9.0", "dev")])
def test_each_version_is_installed_with_the_extras_that_it_has_for_pytorch(installing, tmp_path, version, extras):
    _, asked = installing(f"--transformers={version}")
    assert asked[-1][-2:] == ["--editable", f"{tmp_path / 'checkout'}[{extras}]"]
    assert (tmp_path / "checkout" / "setup.py").read_text().endswith('"av"]')


@pytest.mark.parametrize(("given", "torch"), [("", "torch"), ("2.13.0.dev20260501", "torch==2.13.0.dev20260501")])
def test_the_nightly_is_installed_first_and_then_pinned(installing, given, torch):
    _, (first, second) = installing(f"--torch={given}")
    assert first == ["--pre", "--index-url", install.NIGHTLIES, torch, "torchvision", "torchaudio"]
    assert second[:2] == ["--constraint", "torch==1.0+xpu\ntorchvision==1.0+xpu\ntorchaudio==1.0+xpu\n"]


@pytest.mark.parametrize(
    "flag", ["--torch=2.13", "--torch=2.13.0.dev20260501 numpy", "--transformers=--all", "--transformers=a; b"]
)
def test_an_input_that_is_no_version_is_refused_before_any_work(installing, tmp_path, capsys, flag):
    assert installing(flag) == (2, [])
    assert repr(flag.partition("=")[2]) in capsys.readouterr().out
    assert not (tmp_path / "checkout").exists()


def test_a_version_that_does_not_exist_installs_nothing(installing):
    assert installing("--transformers=9.9.9") == (2, [])
