"""Draws error by layer, and error against size. matplotlib is optional, so it is imported late."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..atomic import check_room, replacing_file
from .divergence import Divergence
from .layer_costs import LayerCost

BY_LAYER, AGAINST_SIZE = "error-by-layer.png", "error-against-size.png"
LONGEST_LABEL = 48
MARKERS = "osD^vPX"


@dataclass(frozen=True)
class Evaluation:
    name: str
    weight_bytes: int
    divergence: Divergence
    layers: list[LayerCost]


def check_plotting(folder: str) -> None:
    """Raises if `write_plots` would fail, and leaves nothing behind."""
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib.") from error
    if not folder:
        raise ValueError("--plot is empty: give a folder.")
    target = Path(folder).expanduser().absolute()
    check_room(f"--plot {folder}", target)
    for name in (BY_LAYER, AGAINST_SIZE):
        if (target / name).is_dir():
            raise IsADirectoryError(f"--plot {folder} can't be written: {name} in it is a folder.")


def write_plots(evaluations: Sequence[Evaluation], folder: str) -> list[Path]:
    """Each image appears whole or not at all."""
    from matplotlib import style

    target = Path(folder).expanduser()
    drawings = {BY_LAYER: error_by_layer, AGAINST_SIZE: error_against_size}
    # Names are users' text, in which $ must not start a formula.
    with style.context(["default", {"text.parse_math": False}]):
        for name, draw in drawings.items():
            with replacing_file(target / name) as staged:
                draw(evaluations).savefig(staged, dpi=130)
    return [target / name for name in drawings]


def error_by_layer(evaluations: Sequence[Evaluation]) -> Any:
    """A panel for each model, with a bar for each block, split by kind of layer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4 * len(evaluations)), layout="constrained")
    colours: dict[str, str] = {"": "grey"}
    for (axes,), evaluation in zip(figure.subplots(len(evaluations), squeeze=False), evaluations, strict=True):
        axes.set_title(f"{_label(evaluation.name)}: measured KL {evaluation.divergence.kl:.4f}", loc="left")
        if evaluation.layers:
            _stack_blocks(axes, evaluation.layers, colours)
        else:
            axes.text(0.5, 0.5, "No layer has an estimate.", ha="center")
            axes.set_axis_off()
    return figure


def error_against_size(evaluations: Sequence[Evaluation]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, max(5, 0.25 * len(evaluations))), layout="constrained")
    axes = figure.subplots()
    ordered = sorted(evaluations, key=lambda evaluation: evaluation.weight_bytes)
    points = [
        axes.scatter(each.weight_bytes / 1e6, each.divergence.kl, s=60, marker=MARKERS[index % len(MARKERS)], zorder=2)
        for index, each in enumerate(ordered)
    ]
    errors = [each.divergence.kl for each in ordered]
    if max(errors) > 10 * min(errors) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, 1.1 * max(errors) or 1)
    axes.set(xlabel="Weights' files, MB", ylabel="KL from float, nats")
    axes.grid(alpha=0.3, which="both")
    _legend(axes, points, [f"{_label(each.name)} ({each.divergence.kl:.4f})" for each in ordered])
    return figure


def _stack_blocks(axes: Any, layers: list[LayerCost], colours: dict[str, str]) -> None:
    heights: dict[str, float] = defaultdict(float)
    kinds = {}
    for layer in layers:
        inside = re.search(r"\.(\d+)\.(.+)", layer.name)
        # Experts that are separate layers share a colour.
        place, kind = (inside[1], re.sub(r"\d+\.", "", inside[2])) if inside else (layer.name.rpartition(".")[2], "")
        bottom = heights[place]
        heights[place] += layer.kl
        colour = colours.setdefault(kind, f"C{len(colours) - 1}")
        kinds[kind] = axes.bar(list(heights).index(place), layer.kl, bottom=bottom, color=colour)
    axes.set_xticks(range(len(heights)), list(heights), fontsize=8)
    for label in axes.get_xticklabels():
        if len(heights) > 40 or not label.get_text().isdecimal():
            label.set_rotation(90)
    axes.set(xlabel="Block", ylabel="Estimated KL, nats", ylim=(0, 1.05 * max(heights.values()) or 1))
    _legend(axes, list(kinds.values())[::-1], [kind or "outside the blocks" for kind in kinds][::-1])


def _legend(axes: Any, handles: list[Any], labels: list[str]) -> None:
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _label(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    return name if len(name) <= LONGEST_LABEL else f"…{name[1 - LONGEST_LABEL :]}"
