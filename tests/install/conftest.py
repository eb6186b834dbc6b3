"""`make test-install` runs these in an environment that has torch, and neither Optimum nor this package."""

import shutil
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.install.environments import Environment, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """What pip can be given, made of the working tree's files as a clone would have them."""
    clone, built = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("built")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--message", "The working tree")
    run(sys.executable, "-m", "build", "--outdir", built, clone, cwd=built)
    [wheel], [sdist] = built.glob("*.whl"), built.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}@{run(*git, 'rev-parse', 'HEAD').strip()}"}


@pytest.fixture(scope="session")
def pip_cache(tmp_path_factory):
    """pip keeps what it builds, so each source is compiled once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def dependencies(sources, tmp_path_factory):
    """What the wheel asks for, less Optimum."""
    environment = Environment(tmp_path_factory.mktemp("dependencies"))
    environment.pip("install", sources["wheel"])
    environment.pip("uninstall", "--yes", "optimum-inc", "optimum")
    return environment


@pytest.fixture(scope="session")
def optimum_intel():
    return "optimum-intel==2.2.*"


@pytest.fixture(scope="session")
def openvino_dependencies(sources, dependencies, optimum_intel, tmp_path_factory):
    """What the wheel and optimum-intel ask for together, less Optimum."""
    environment = Environment(tmp_path_factory.mktemp("openvino"), dependencies)
    environment.pip("install", "--no-deps", optimum_intel)
    required = map(Requirement, environment.distributions()["optimum-intel"].requires)
    # PyPI's torchvision fails at import beside a CPU build of torch, and language models don't need it.
    wanted = [item for item in required if item.name != "torchvision" and "extra" not in str(item.marker)]
    environment.pip("install", sources["wheel"], *map(str, wanted))
    environment.pip("uninstall", "--yes", "optimum-inc", "optimum-intel", "optimum")
    return environment
