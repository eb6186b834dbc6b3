import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = "optimum.intel.neural_compressor"
SOURCE = ROOT.joinpath(*PACKAGE.split("."))


def layout():
    """The names in the first column of the manual's table, from the top."""
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n## ")[1]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)]


def imported_parts(code, package):
    """The top-level folders and files of ours that `code` imports, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.removeprefix(f"{PACKAGE}.").split(".")[0] for name in names if name.startswith(f"{PACKAGE}.")}


@pytest.mark.parametrize(
    "code", ["from ..cli.env import run", "from .. import cli", f"def late():\n    import {PACKAGE}.cli.env"]
)
def test_each_spelling_of_an_import_is_seen(code):
    assert imported_parts(code, f"{PACKAGE}.nn") == {"cli"}


def test_imports_point_down_the_layout_of_the_manual():
    order = layout()
    files = {path: path.relative_to(SOURCE).with_suffix("").parts for path in SOURCE.rglob("*.py")}
    del files[SOURCE / "__init__.py"]
    assert sorted(order) == sorted({parts[0] for parts in files.values()}), "docs/architecture.md must list each part"
    upward = [
        f"{path.relative_to(SOURCE)} imports {part}"
        for path, parts in files.items()
        for part in imported_parts(path.read_text(encoding="utf-8"), ".".join([PACKAGE, *parts[:-1]]))
        if part not in order[order.index(parts[0]) :]
    ]
    assert not upward
