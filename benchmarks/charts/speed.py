"""Prompt and decode speed beside the other engines."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.charts.tables import Row, number, read_table

MODEL = "SmolLM2-1.7B"
PHASES = ("Prompt, tokens/s", "Decode, tokens/s")


def read(docs: Path) -> list[Row]:
    rows = read_table(docs / "benchmarks.md", MODEL)
    engines = [{"Engine": next(iter(row.values()))} | {phase: row[phase] for phase in PHASES} for row in rows]
    return [engine for engine in engines if "general path" not in engine["Engine"]]


def draw(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    figure.suptitle(f"{MODEL} at 4 bits, on two cores with AVX2. Longer is faster.")
    names = [row["Engine"] for row in rows]
    colours = ["tab:blue" if name == "optimum-inc" else "darkgray" for name in names]
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), PHASES, strict=True):
        bars = axes.barh(names, [number(row[phase]) for row in rows], color=colours, height=0.65)
        axes.bar_label(bars, [row[phase] for row in rows], padding=3)
        axes.set_title(phase, loc="left", fontsize="medium", fontweight="bold")
        axes.set(xticks=[], xmargin=0.15, ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
