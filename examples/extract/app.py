# /// script
# dependencies = ["pydantic"]
# ///
"""Orders from emails

Turns each text into a row of a table. The texts never leave this device.
"""

import asyncio
import csv
import io
import re
import sys
from pathlib import Path

from pydantic import BaseModel, Field

import pyweb

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TASK = "Give the customer's name, the product that they order and its quantity, as JSON."


class Order(BaseModel):
    customer: str = Field(max_length=60)
    product: str = Field(max_length=60)
    quantity: int = Field(ge=0, le=1_000_000)


def as_text(cell: object) -> object:
    """Puts a quote before what a spreadsheet would run as a formula, also where it splits cells at ; or tabs."""
    return re.sub(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])""", r"\1'", cell) if isinstance(cell, str) else cell


@pyweb.expose
async def extract(files: list[pyweb.File]):
    """Reads one order from each text file."""
    prompts = [f"{file.text()}\n\n{TASK}" for file in files]
    model = await pyweb.shared(MODEL)
    replies = await model.generate_many(prompts, pyweb.progress, schema=Order, temperature=0)
    orders = [Order.model_validate_json(reply.text) for reply in replies]
    rows = [{"file": file.name, **order.model_dump()} for file, order in zip(files, orders, strict=True)]
    sheet = io.StringIO()
    csv.writer(sheet).writerows([["file", *Order.model_fields], *(map(as_text, row.values()) for row in rows)])
    # Excel reads UTF-8 only after a byte-order mark.
    return rows, pyweb.File("orders.csv", sheet.getvalue().encode("utf-8-sig"))


if __name__ == "__main__":
    _, table = asyncio.run(extract([pyweb.File(path.name, path.read_bytes()) for path in map(Path, sys.argv[1:])]))
    print(table.text(), end="")
