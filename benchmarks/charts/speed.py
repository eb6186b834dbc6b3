"""Speed and error of the model that the README's command makes, beside the other engines."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.charts.tables import Row, number, read_table

MODEL = "SmolLM2-135M"
# A column of the table, and the title of its panel.
PANELS = {
    "Prompt, tokens/s": "Prompt, tokens/s\nlonger is better",
    "Decode, tokens/s": "Decode, tokens/s\nlonger is better",
    "KL": "Error on film reviews, KL\nshorter is better",
}


def read(docs: Path) -> list[Row]:
    rows = read_table(docs / "benchmarks.md", MODEL)
    named = {f"{next(iter(row.values()))} ({row['Tensors, MB']} MB)": row for row in rows}
    return [
        {"Engine": name} | {key: row[key] for key in PANELS} for name, row in named.items() if "general" not in name
    ]


def draw(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    figure.suptitle(f"{MODEL} with --bits 4 and no dataset, on two cores with AVX2")
    names = [row["Engine"] for row in rows]
    colours = ["tab:blue" if name.startswith("optimum-inc") else "darkgray" for name in names]
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True):
        bars = axes.barh(names, [number(row[key] or "0") for row in rows], color=colours, height=0.65)
        axes.bar_label(bars, [row[key] or "not timed" for row in rows], padding=3)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set(xticks=[], xmargin=0.25, ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
