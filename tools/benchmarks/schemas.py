"""Times a real model's replies with and without a JSON schema, for docs/structured-output.md."""

import argparse

import pyweb
from tools.common import runners


def _record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_ITEM = _record(product=_TEXT, quantity=_NUMBER)
TASKS = {
    "contact": (
        "Extract the person's name, age, city, job and email address as JSON.",
        _record(name=_TEXT, age=_NUMBER, city=_TEXT, job=_TEXT, email=_TEXT),
        [
            "Maria Keller, 34, is a nurse in Hamburg. You can reach her at maria.keller@example.com.",
            "I'm Tom Okafor, a 52-year-old civil engineer living in Leeds. My email is tokafor@example.org.",
            "Our new colleague Priya Nair (28) joins the Toronto office as a data analyst: priya@example.net.",
            "Write to luis.ortega@example.com for Luis Ortega, who at 61 still teaches history in Seville.",
        ],
    ),
    "order": (
        "Extract the customer, the items ordered and whether the order is urgent, as JSON.",
        _record(customer=_TEXT, items={"type": "array", "items": _ITEM, "maxItems": 5}, urgent={"type": "boolean"}),
        [
            "Hi, this is Anna Berg. Please send 3 desk lamps and 2 office chairs. There is no hurry.",
            "Corner Bakery needs 20 bags of flour, 5 boxes of yeast and 12 cartons of eggs by tomorrow morning!",
            "From David Chen: I'd like 1 road bike, 2 inner tubes and 1 helmet, whenever they are in stock.",
            "Urgent, from Hillside School: 40 notebooks, 100 pencils, 6 staplers and 4 whiteboards.",
        ],
    ),
    "ticket": (
        "Turn this message into a support ticket in JSON, with a title, a category, a priority and a summary.",
        _record(
            title=_TEXT,
            category={"enum": ["billing", "delivery", "account", "bug"]},
            priority={"enum": ["low", "medium", "high"]},
            summary=_TEXT,
        ),
        [
            "I was charged twice for my March subscription and would like one of the payments refunded.",
            "My parcel was due last Monday, but the tracking page has said 'in transit' for nine days now.",
            "Since the last update the app crashes whenever I attach a photo, and I lose the message I was writing.",
            "I changed phones and no longer get the login codes, so I am locked out. I need my invoices today.",
        ],
    ),
}


async def compare(model: pyweb.Model, tasks: dict, max_tokens: int) -> None:
    """A task's first reply fills the mask cache and is not counted. The others are timed as new texts, and again."""

    async def counts(prompt: str, schema: dict | None) -> list[float]:
        model._engine.scheduler.blocks.clear()  # so that the KV cache does not grow
        reply = await model.generate(prompt, schema=schema, temperature=0, speculate=False, max_tokens=max_tokens)
        return [max(reply.usage.completion_tokens - 1, 0), reply.usage.decode_seconds, reply.usage.prefill_seconds]

    def report(name: str, rows: list[list[float]]) -> None:
        free, free_seconds, free_prefill, bound, bound_seconds, bound_prefill = map(sum, zip(*rows, strict=True))
        without, within = free / free_seconds, bound / bound_seconds
        # A reply's forced opening comes with its first token, so only this second ratio counts the time for it.
        whole = bound / (bound_seconds + bound_prefill) / (free / (free_seconds + free_prefill))
        print(
            f"{name:<20}without {without:>6,.0f} tokens/s ({free} tokens), with {within:>6,.0f} ({bound}): "
            f"{within / without:.2f}; with the prefill {whole:.2f}",
            flush=True,
        )

    for stage in "warm-up", "new", "again":
        total = []
        for name, (instruction, schema, texts) in tasks.items():
            prompts = [f"{instruction}\n\n{text}" for text in texts]
            rows = [await counts(prompt, None) + await counts(prompt, schema) for prompt in prompts][1:]
            total += rows
            if stage != "warm-up":
                report(f"{name}, {stage}", rows)
        if stage == "warm-up":  # The programs stay recorded, but the masks and their graph must be made anew.
            del model._requests._grammars
            model._engine.scheduler.masks.clear()
        else:
            report(f"total, {stage}", total)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.schemas", description=__doc__)
    runners.add_options(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.set_defaults(max_tokens=128)
    options = parser.parse_args()
    runners.run(compare, options, {name: TASKS[name] for name in options.tasks}, options.max_tokens)


if __name__ == "__main__":
    main()
