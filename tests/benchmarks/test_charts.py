import json

import pytest
from PIL import Image

from benchmarks.charts import error, speed
from benchmarks.charts.__main__ import CHARTS, DOCS, main
from benchmarks.charts.tables import number, read_table


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_readmes_charts_show_what_the_tables_say_now(tmp_path):
    main(["--output", str(tmp_path)])
    for name in CHARTS:
        with Image.open(DOCS / "charts" / name) as published, Image.open(tmp_path / name) as drawn:
            figures = [json.loads(picture.info["Description"]) for picture in (published, drawn)]
        assert figures[0] == figures[1], "A table has changed: run `python -m benchmarks.charts`."


def test_each_bar_and_point_is_a_figure_of_its_table():
    rows = speed.read(DOCS)
    for axes, key in zip(speed.draw(rows).axes, speed.PANELS, strict=True):
        assert [bar.get_width() for bar in axes.patches] == [number(row[key] or "0") for row in rows]
    rows = error.read(DOCS)
    points = [tuple(point) for line in error.draw(rows).axes[0].lines for point in line.get_xydata()]
    assert sorted(points) == sorted((number(row["Size, MB"]), number(row["KL"])) for row in rows)


def test_a_table_is_found_by_its_first_heading_and_must_be_the_only_one(tmp_path):
    (page := tmp_path / "page.md").write_text("| A | B |\n|---|--:|\n| `x` | **1,513** |\n\n| AB |\n|---|\n| y |\n")
    assert read_table(page, "A | B") == [{"A": "x", "B": "1,513"}]
    with pytest.raises(ValueError, match="2 tables"):
        read_table(page, "A")
