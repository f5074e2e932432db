"""What a function's result becomes: plain data for a developer's own page, or views that static/app/views.js draws."""

import dataclasses
import datetime
import enum
import io
import json
import numbers
import sys
import uuid
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from pyweb.errors import BadArgument
from pyweb.page.api import File, Markdown

View = dict[str, object]

MAX_ROWS = 1000  # shown of a table; a page with many more is slow to lay out
_AS_STRINGS = (numbers.Number, datetime.timedelta, PurePath, uuid.UUID)


def plain(value: Any, *, labels: bool = False) -> Any:
    """`value` in JSON's types, bytes and files. With `labels`, an enum's member is given as a person would read it."""

    def convert(value: Any) -> Any:
        match value:
            case enum.Enum():
                return label(value) if labels else convert(value.value)
            case None | bool() | int() | float() | str() | File():
                return value
            case bytes() | bytearray() | memoryview():
                return bytes(value)
            case Mapping():
                return {convert_key(key): convert(item) for key, item in value.items()}
            case set() | frozenset():
                items = [convert(item) for item in value]
                return sorted(items, key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))
        if _is_instance(value, "pandas.api.typing", "NaTType", "NAType"):
            return None
        if _is_frame(value):
            return convert(_records(_with_index(value)))
        if _is_instance(value, "pydantic", "BaseModel"):
            return convert(value.model_dump(mode="json"))
        if _is_picture(value):
            return _png(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: convert(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if hasattr(value, "tolist"):  # NumPy's arrays and scalars
            return convert(value.tolist())
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, _AS_STRINGS):
            return str(value)
        if isinstance(value, Collection):
            return [convert(item) for item in value]
        raise BadArgument(f"a page cannot be sent a value of the type {type(value).__name__}; convert it first")

    def convert_key(key: object) -> object:
        converted = convert(key)
        return converted if isinstance(converted, str | int | float | None) else as_json(converted)

    return convert(value)


def label(choice: object) -> object:
    """An enum's member as a person would read it: its value if that is text, and otherwise its name."""
    if not isinstance(choice, enum.Enum):
        return choice
    return choice.value if isinstance(choice.value, str) else choice.name or str(choice)


def views(result: object) -> list[View]:
    """How a form shows a result. Text is made here, since JavaScript would round large integers and reorder keys."""
    has_table = isinstance(result, tuple) and any(isinstance(part, list) and _is_table(plain(part)) for part in result)
    if isinstance(result, list | tuple) and (has_table or any(map(_needs_own_view, result))):
        return [view | {"apart": True} for part in result for view in views(part)]
    if _is_frame(result):
        frame = _with_index(result)
        return [_table(plain(_records(frame[:MAX_ROWS]), labels=True), len(frame), plain(frame.columns))]
    match value := plain(result, labels=True):
        case None:
            return []
        case str():
            return [{"kind": "markdown" if isinstance(value, Markdown) else "text", "text": value}]
        case File() | bytes():
            return [{"kind": "file", "file": value if isinstance(value, File) else File("result.bin", value)}]
        case list() if _is_table(value):
            return [_table(value[:MAX_ROWS], len(value))]
    return [{"kind": "text", "text": as_json(value, indent=2) + "\n"}]


def as_json(value: object, indent: int | None = None) -> str:
    """Plain data as JSON for people to read. NaN and the infinities appear by name, and a file as its description."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_describe)


def _describe(file: File | bytes) -> str:
    return repr(file) if isinstance(file, File) else f"<{len(file):,} bytes>"


def _needs_own_view(part: object) -> bool:
    return isinstance(part, File | bytes | Markdown) or _is_frame(part) or _is_picture(part)


def _is_frame(value: object) -> bool:
    return _is_instance(value, "pandas", "DataFrame", "Series")


def _is_picture(value: object) -> bool:
    return _is_instance(value, "matplotlib.artist", "Artist") or _is_instance(value, "PIL.Image", "Image")


def _is_table(rows: list[Any]) -> bool:
    return all(isinstance(row, dict) for row in rows) and any(rows)


def _table(shown: list[dict[Any, Any]], count: int, columns_if_empty: Collection[object] = ()) -> View:
    def text(cell: object) -> str:
        return "" if cell is None else cell if isinstance(cell, str) else as_json(cell)

    columns = dict.fromkeys(key for row in shown for key in row) or columns_if_empty
    return {
        "kind": "table",
        "columns": [text(column) for column in columns],
        "numeric": [all(isinstance(row.get(column), int | float | None) for row in shown) for column in columns],
        "rows": [[text(row.get(column)) for column in columns] for row in shown],
        "count": count,
    }


def _with_index(table: Any) -> Any:
    """A DataFrame or Series as a DataFrame whose index is among its columns, unless that only holds row numbers."""
    frame = table.to_frame() if table.ndim == 1 else table
    numbers_rows = table.ndim == 2 and frame.index.name is None and frame.index.dtype.kind in "iu"
    if not numbers_rows:
        frame = frame.reset_index(allow_duplicates=True)
    if not frame.columns.is_unique:
        raise BadArgument(f"the table's columns, {list(frame.columns)!r:.80}, repeat a name; rename one")
    return frame


def _records(frame: Any) -> Any:
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _png(picture: Any) -> File:
    """A Pillow image, or a Matplotlib figure or a part of one, such as the axes that `DataFrame.plot` returns."""
    png = io.BytesIO()
    if _is_instance(picture, "PIL.Image", "Image"):
        # PNG has no place for CMYK and some other modes.
        (picture if picture.mode in ("1", "L", "P", "RGB", "I;16") else picture.convert("RGBA")).save(png, "PNG")
    else:
        picture.figure.savefig(png, format="png", dpi=150, bbox_inches="tight")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(picture.figure)  # As in a notebook. Otherwise the next call would draw over this one.
    return File("picture.png", png.getvalue())


def _is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` for a package that pyweb does not import. If the script has not either, no value is of its types."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))
