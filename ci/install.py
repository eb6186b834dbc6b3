"""Fills a fresh environment: a PyTorch XPU nightly, and a checkout of Transformers with what its tests need."""

import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from ci import Refusal

NIGHTLIES = "https://download.pytorch.org/whl/nightly/xpu"
TRANSFORMERS = "https://github.com/huggingface/transformers"
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def install_transformers(nightly: str, version: str, checkout: Path) -> None:
    torch = torch_requirement(nightly)
    check_out(version, checkout, TRANSFORMERS)
    pip_install("--pre", "--index-url", NIGHTLIES, torch, *TORCH_FAMILY[1:])
    install_checkout(checkout.resolve())


def install_checkout(checkout: Path) -> None:
    setup = (checkout / "setup.py").read_text("utf-8")
    # That pin of version 4 has no wheels, and builds with neither Cython 3 nor FFmpeg 5.
    (checkout / "setup.py").write_text(setup.replace('"av==9.2.0"', '"av"'), "utf-8")
    # In version 4, `dev` also brings old builds of TensorFlow and JAX. Version 5 has no `dev-torch`.
    extras = "dev-torch,testing,video" if '"dev-torch"' in setup else "dev"
    install_beside_torch("--editable", f"{checkout}[{extras}]")


def torch_requirement(nightly: str) -> str:
    if not nightly.strip():
        return "torch"
    if not re.fullmatch(r"\d+\.\d+\.\d+\.dev\d{8}(\+xpu)?", nightly.strip()):
        raise Refusal(f"{nightly!r} is not a PyTorch nightly: use the form 2.13.0.dev20260501, or none for the latest.")
    return f"torch=={nightly.strip()}"


def check_out(version: str, checkout: Path, repository: str) -> None:
    version = version.strip()
    if version and not re.fullmatch(r"\w[\w./-]*", version):
        raise Refusal(
            f"{version!r} is not a version of Transformers: use a release such as 5.5.0, a branch or a commit."
        )
    if checkout.exists():
        raise Refusal(f"{checkout} exists: name a new folder for the checkout.")
    version = version or latest_release(repository)
    reference = f"v{version}" if re.match(r"\d+\.\d+\.", version) else version
    git("init", "--quiet", str(checkout.resolve()))
    git("-C", str(checkout), "fetch", "--quiet", "--depth=1", repository, reference)
    git("-C", str(checkout), "checkout", "--quiet", "--detach", "FETCH_HEAD")


def latest_release(repository: str) -> str:
    releases = re.findall(r"refs/tags/v(\d+\.\d+\.\d+)$", git("ls-remote", "--tags", repository), re.MULTILINE)
    return max(releases, key=lambda release: [int(part) for part in release.split(".")])


def install_beside_torch(*requirements: str) -> None:
    """Fails rather than let a dependency put PyPI's CUDA build in the nightly's place."""
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "pins.txt")
        pins.write_text("".join(f"{name}=={metadata.version(name)}\n" for name in TORCH_FAMILY))
        pip_install("--constraint", str(pins), *requirements)


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def pip_install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=True)
