"""What must happen before our package is imported: `from optimum.intel import INCQuantizer`, although `optimum.intel`
is not ours, and importing the package when Transformers meets one of our folders.

A .pth file imports this when Python starts, so it imports nothing, and waits for the modules that it adds to.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every program's start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PARENT = "optimum.intel"
PACKAGE = f"{PARENT}.neural_compressor"
SWITCH = "OPTIMUM_INC_AUTOLOAD"
# In a config.json: our key in its quantization_config, and the widths of a model that was cut.
OUR_KEY, WIDTHS_KEY = "optimum_inc", "optimum_inc_widths"

_waiting: "dict[str, Callable[[Any], None]]" = {}


def after_import(name: str, action: "Callable[[Any], None]") -> None:
    """Gives the module to `action`: now if it is imported already, and otherwise when it is."""
    _waiting[name] = action
    if module := sys.modules.get(name):
        action(module)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name == PACKAGE:
            _refuse_old_optimum_intel()
        if name not in _waiting:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, others), None)
        if spec:
            spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a module's loader, which is None for `optimum.intel` without optimum-intel."""

    def __init__(self, module_name: str, loader: "Any") -> None:
        self.module_name, self.loader = module_name, loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def create_module(self, spec: "Any") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        if self.loader:
            module.__loader__ = module.__spec__.loader = self.loader
            self.loader.exec_module(module)
        _waiting[self.module_name](sys.modules[self.module_name])  # It may have put a lazy module in its own place.


def _add_our_names(module: "Any") -> None:
    module.__dict__["__getattr__"] = _exported
    ours = os.path.join(os.path.dirname(__file__), *PARENT.split("."))
    if ours not in module.__path__:  # An editable install.
        module.__path__ = [*module.__path__, ours]


def _exported(name: str) -> "Any":
    if name.startswith("INC"):
        return getattr(__import__(PACKAGE, fromlist=[name]), name)
    raise AttributeError(f"module {PARENT!r} has no attribute {name!r}")


def _watch_for_our_folders(quantizers: "Any") -> None:
    """`from_pretrained` asks `get_hf_quantizer` before it builds a model. lm_eval asks `from_dict` before that."""
    if not hasattr(quantizers, "get_hf_quantizer"):  # A Transformers that is too old for us must still work.
        return
    configs = quantizers.AutoQuantizationConfig
    stock_get, stock_from_dict = quantizers.get_hf_quantizer, configs.from_dict

    def get_hf_quantizer(config: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        if _is_ours(getattr(config, "quantization_config", None)) or hasattr(config, WIDTHS_KEY):
            _autoload()
        return stock_get(config, *args, **kwargs)

    def from_dict(quantization_config_dict: "Any") -> "Any":
        # The package puts a `from_dict` of its own in front of this one.
        is_taken_over = _is_ours(quantization_config_dict) and _autoload()
        return (configs.from_dict if is_taken_over else stock_from_dict)(quantization_config_dict)

    quantizers.get_hf_quantizer, configs.from_dict = get_hf_quantizer, staticmethod(from_dict)


def _is_ours(quantization_config: "Any") -> bool:
    return isinstance(quantization_config, dict) and OUR_KEY in quantization_config


def _autoload() -> bool:
    if is_wanted := os.environ.get(SWITCH) != "0":
        __import__(PACKAGE)
    return is_wanted


def _refuse_old_optimum_intel() -> None:
    from importlib import metadata

    for distribution in metadata.distributions(name="optimum-intel"):
        if distribution.version.split(".")[0] in ("0", "1"):
            raise ImportError(
                f"optimum-intel {distribution.version} has files of its own at {PACKAGE}. "
                "Upgrade it to 2.0 or later, or uninstall it; then install optimum-inc again."
            )


after_import(PARENT, _add_our_names)
after_import("transformers.quantizers.auto", _watch_for_our_folders)
sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
