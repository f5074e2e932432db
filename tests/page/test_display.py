"""What each kind of result becomes."""

import datetime
import decimal
import enum
import io

import numpy as np
import pandas as pd
import pydantic
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

import pyweb
from pyweb.page.display import MAX_ROWS, plain, views

Size = enum.Enum("Size", ["SMALL", "LARGE"])


class Order(pydantic.BaseModel):
    day: datetime.date
    count: int


def test_a_page_of_one_s_own_gets_json_s_types():
    assert plain([np.eye(1), np.float32(0.5), Size.LARGE, (1, {10, 9})]) == [[[1.0]], 0.5, 2, [1, [9, 10]]]
    assert plain(pyweb.Event("text", "a")) == {"kind": "text", "text": "a", "tool_call": None}
    assert plain({datetime.date(2026, 1, 2): decimal.Decimal("1.10"), (1, 2): 3}) == {"2026-01-02": "1.10", "[1, 2]": 3}


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ("**<b>**", "**<b>**"),
        (3**35, "50031545098999707\n"),
        (float("nan"), "NaN\n"),
        ({2025: 900, 2023: "é"}, '{\n  "2025": 900,\n  "2023": "é"\n}\n'),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        ({"b", "a"}, '[\n  "a",\n  "b"\n]\n'),
        (Size.LARGE, "LARGE"),
        ([], "[]\n"),
    ],
)
def test_plain_values_are_exact_text(result, text):
    assert views(result) == [{"kind": "text", "text": text}]


@pytest.mark.parametrize(
    ("result", "columns", "rows"),
    [
        ([{2: "x", 1: None}, {3: [1]}], ["2", "1", "3"], [["x", "", ""], ["", "", "[1]"]]),
        ([Order(day="2026-01-02", count=3**35)], ["day", "count"], [["2026-01-02", "50031545098999707"]]),
        (pd.DataFrame({"n": [3**35, 1], "x": [0.5, None]}), ["n", "x"], [["50031545098999707", "0.5"], ["1", ""]]),
        (pd.DataFrame({"at": pd.to_datetime(["2026-01-02", None])}), ["at"], [["2026-01-02T00:00:00"], [""]]),
        (pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").n.sum(), ["k", "n"], [["a", "3"]]),
        (pd.Series({2025: 900, 2023: 700}, name="n"), ["index", "n"], [["2025", "900"], ["2023", "700"]]),
        (pd.DataFrame({"n": []}), ["n"], []),
    ],
)
def test_records_are_a_table(result, columns, rows):
    (table,) = views(result)
    assert (table["kind"], table["columns"], table["rows"]) == ("table", columns, rows)


def test_a_long_table_says_how_many_rows_it_has():
    (table,) = views([{"n": n} for n in range(MAX_ROWS + 1)])
    assert (len(table["rows"]), table["count"]) == (MAX_ROWS, MAX_ROWS + 1)


def test_pictures_become_png_files():
    def shown(picture):
        (view,) = views(picture)
        assert view["file"].type == "image/png"
        return Image.open(io.BytesIO(view["file"].data)).convert("RGB")

    assert shown(Image.new("CMYK", (3, 2), (0, 255, 255, 0))).getpixel((2, 1)) == (255, 0, 0)
    axes = Figure(facecolor="blue").subplots()
    assert shown(axes).getpixel((0, 0)) == shown(axes.figure).getpixel((0, 0)) == (0, 0, 255)


def test_the_next_call_does_not_draw_over_pyplot_s_figure():
    pyplot.switch_backend("agg")
    views(pyplot.plot([1, 2]))
    assert pyplot.get_fignums() == []


def test_the_parts_of_a_tuple_are_shown_one_after_another():
    parts = views((pyweb.Markdown("# A"), [{"n": 1}], "text", pyweb.File("a.csv", "n")))
    assert [part["kind"] for part in parts] == ["markdown", "table", "text", "file"]
    assert [part["kind"] for part in views(("Found:", [{"n": 1}]))] == ["text", "table"]
    assert [part["kind"] for part in views(("Packed:", b"\0"))] == ["text", "file"]
