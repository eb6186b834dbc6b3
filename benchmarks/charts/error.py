"""Error against size, for our recommended methods and the other tools."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.charts.tables import Row, number, read_table

# By the start of a row's method: its series, colour and marker. The plainer methods of ours stay in the table.
SERIES = {
    "gptq": ("optimum-inc, gptq", "tab:blue", "o"),
    "best": ("optimum-inc, best", "navy", "D"),
    "llama.cpp": ("llama.cpp", "tab:orange", "s"),
    "auto-round": ("auto-round", "tab:green", "^"),
    "OpenVINO": ("OpenVINO", "tab:red", "v"),
}


def read(docs: Path) -> list[Row]:
    rows = [row for row in read_table(docs / "benchmarks.md", "Method | Bits") if row["Size, MB"]]
    kept = ("Method", "Bits", "Size, MB", "KL")
    return [{key: row[key] for key in kept} for row in rows if row["Method"].startswith(tuple(SERIES))]


def draw(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    figure.suptitle("SmolLM2-135M: error against size. Lower and further left is better.")
    axes = figure.subplots()
    for start, (series, colour, marker) in SERIES.items():
        chosen = [row for row in rows if row["Method"].startswith(start)]
        points = [(number(row["Size, MB"]), number(row["KL"])) for row in chosen]
        axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=8, label=series)
        # llama.cpp's points have others on their left.
        offset, align = ((8, 0), "left") if start == "llama.cpp" else ((-8, 0), "right")
        for row, point in zip(chosen, points, strict=True):
            note = axes.annotate(label(row, start), point, offset, textcoords="offset points")
            note.set(color=colour, fontsize="small", ha=align, va="center")
    axes.set(xlabel="Size, MB", ylabel="KL from float32, in nats (log scale)", yscale="log", xmargin=0.12)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right")
    return figure


def label(row: Row, start: str) -> str:
    return row["Method"].removeprefix(start).strip(", ") or f"{row['Bits']} bits"
