"""Runs each page's snippets from top to bottom, as a reader would: in one working folder and one Python session."""

import json
import re
import shutil
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
import yaml
from transformers.utils import logging

from tests.manual.commands import run_shell
from tests.manual.pages import PAGES, snippets
from tests.manual.stand_ins import write_stand_ins

pytestmark = pytest.mark.slow


def run_page(page):
    session = {"__name__": "__main__"}
    for snippet in snippets(page):
        print(f"{page.name}, line {snippet.line}")
        text = snippet.text
        match snippet.language:
            case "python" | "diff":
                if snippet.language == "diff":
                    text = "".join(line[1:] for line in text.splitlines(keepends=True) if not line.startswith("-"))
                exec(compile("\n" * snippet.line + text, page, "exec"), session)  # Tracebacks show the page's lines.
            case "sh" | "bash":
                run_shell(text)
            case "yaml":
                assert isinstance(yaml.safe_load(text), dict)
                save_for_a_command(text, page)
            case "json":
                json.loads(text)
            case "text":  # What a command prints.
                pass
            case other:
                pytest.fail(f"No rule runs a snippet marked {other!r}.")


def save_for_a_command(text, page):
    """YAML runs by being read, so its first line names its file, and a command of the page must take that."""
    name = re.match(r"# (\S+\.ya?ml)\n", text)
    assert name, "Start a YAML snippet with a comment that names its file."
    Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
    Path(name[1]).write_text(text)
    words = {word for snippet in snippets(page) if snippet.language in ("sh", "bash") for word in snippet.text.split()}
    assert words & {name[1], str(Path(name[1]).parent)}, f"No command reads {name[1]}."


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    write_stand_ins(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture(autouse=True)
def working_folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    # A name that has no stand-in fails at once, and downloads nothing.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    verbosity, threads = logging.get_verbosity(), torch.get_num_threads()
    torch.manual_seed(0)
    yield
    logging.set_verbosity(verbosity)
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules", "ignore:.*pin_memory")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, request):
    if any("push_to_hub" in snippet.text for snippet in snippets(page)):
        request.getfixturevalue("hub")
    run_page(page)


@pytest.mark.parametrize(
    ("language", "text", "cause"),
    [
        ("python", "from optimum.intel.neural_compressor import Gone", "Gone"),
        ("sh", "optimum-cli inc generate -m gone --prompt Why", "gone"),
        ("sh", "torchrun --no-python optimum-cli inc env --gone", "2"),
        ("sh", "python -m benchmarks.matrix --gone", "2"),
        ("sh", "make gone", "gone"),
        ("sh", "make test GONE=1", "GONE"),
        ("sh", "make benchmark ARGS=--gone", "2"),
        ("sh", 'pip install ".[gone]"', "gone"),
        ("sh", "transformers serve gone", "gone"),
        ("sh", "gone --help", "No rule"),
        ("yaml", "# gone.yaml\nbits: 4", "No command reads"),
        ("", "make test", "No rule"),
    ],
)
def test_a_wrong_snippet_fails(language, text, cause):
    (page := Path("page.md")).write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises((AssertionError, ImportError, SystemExit, pytest.fail.Exception), match=cause):
        run_page(page)
