"""Lets `from optimum.intel import INCQuantizer` work, although `optimum.intel` is not ours.

A .pth file imports this when Python starts, so it does nothing until `optimum.intel` itself is imported.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every program's start.
if TYPE_CHECKING:
    from typing import Any

PARENT = "optimum.intel"
PACKAGE = f"{PARENT}.neural_compressor"


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == PACKAGE:
            _refuse_old_optimum_intel()
        if name != PARENT:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, others), None)
        if spec:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps the loader of optimum-intel's package, or None without it."""

    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def create_module(self, spec: "Any") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        if self.loader:
            self.loader.exec_module(module)
        module = sys.modules[PARENT]  # optimum-intel puts a lazy module in its own place.
        module.__dict__["__getattr__"] = _exported
        ours = os.path.join(os.path.dirname(__file__), *PARENT.split("."))
        if ours not in module.__path__:  # An editable install.
            module.__path__ = [*module.__path__, ours]


def _exported(name: str) -> "Any":
    if name.startswith("INC"):
        return getattr(__import__(PACKAGE, fromlist=[name]), name)
    raise AttributeError(f"module {PARENT!r} has no attribute {name!r}")


def _refuse_old_optimum_intel() -> None:
    from importlib import metadata

    for distribution in metadata.distributions(name="optimum-intel"):
        if distribution.version.split(".")[0] in ("0", "1"):
            raise ImportError(
                f"optimum-intel {distribution.version} has files of its own at {PACKAGE}. "
                "Upgrade it to 2.0 or later, or uninstall it; then install optimum-inc again."
            )


sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
