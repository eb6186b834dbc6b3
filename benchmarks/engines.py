"""The table of engines."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import venvs
from benchmarks.conversion import recipes
from benchmarks.results import DEFAULT_SETTING


@dataclass(frozen=True)
class Engine:
    title: str
    runner: str  # a module of `benchmarks.runners`
    convert: Callable[[recipes.Job, Path], Path]
    python: Callable[[Path], Path] = venvs.current
    environment: dict[str, str] = field(default_factory=dict)
    # Options for the runner's `load`, by name. The best depends on the CPU and the model, so all are tried.
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: {DEFAULT_SETTING: {}})


ENGINES = {
    "float32": Engine("Transformers, float32", "float32", recipes.float32),
    "torch-int4": Engine(
        "Transformers, PyTorch's int4 op",
        "torch_int4",
        recipes.torch_int4,
        settings={f"{dtype} activations": {"activations": dtype} for dtype in ("float32", "bfloat16")},
    ),
    "llama.cpp": Engine(
        "llama.cpp, Q4_0",
        "llama",
        recipes.llama,
        venvs.llama,
        settings={"flash attention": {"flash_attention": True}, "plain attention": {"flash_attention": False}},
    ),
    "openvino": Engine(
        "OpenVINO GenAI, int4",
        "openvino",
        recipes.openvino,
        venvs.openvino,
        settings={"paged attention": {"paged_attention": True}, "stateful attention": {"paged_attention": False}},
    ),
    "ours": Engine("optimum-inc", "ours", recipes.ours, environment={"OPTIMUM_INC_RUNTIME": "1"}),
    "ours-general": Engine("optimum-inc, general path", "ours", recipes.ours, environment={"OPTIMUM_INC_RUNTIME": "0"}),
}
