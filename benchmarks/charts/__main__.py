"""`python -m benchmarks.charts` draws docs/charts/ anew. It measures nothing."""

import json
from pathlib import Path

from benchmarks.charts import error, speed
from benchmarks.harness.options import Parser

DOCS = Path(__file__).resolve().parents[2] / "docs"
CHARTS = {"speed.png": speed, "error.png": error}


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("charts")
    parser.add_argument("--output", type=Path, default=DOCS / "charts", help="the folder to write")
    folder = parser.parse_args(arguments).output
    folder.mkdir(parents=True, exist_ok=True)
    for name, chart in CHARTS.items():
        rows = chart.read(DOCS)
        # A picture keeps its figures, so that a test can tell when the table has changed since.
        chart.draw(rows).savefig(folder / name, dpi=150, metadata={"Description": json.dumps(rows)})


if __name__ == "__main__":
    main()
