"""Times the token masks of JSON schemas, natively and in Pyodide, for docs/structured-output.md."""

import argparse
import inspect
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.server.chromium import blank_page, hosted
from pyweb.server.http import create_app
from tools.common.driven_python import Python
from tools.common.vocabulary import TOKENS, make_vocabulary

REPLIES = 6
PROSE = (inspect.getdoc(random) or "").split()

_IN_PYODIDE = """
import time
from collections.abc import Callable, Iterator
from typing import Any
from pyweb import host
{measure}
binding = await host.open_tokenizer(await host.open_folder(".").fetch("tokenizer.json"))
result = list(measure(binding, cases, time.perf_counter))
"""


def cases() -> dict[str, tuple[Any, list[str]]]:
    """Schemas, each with replies that differ in their words, lengths and shapes."""
    rng = random.Random(0)

    def words(most: int) -> str:
        return " ".join(rng.choices(PROSE, k=most))[: rng.randint(most // 2, most)]

    def record(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties)}

    def order() -> Any:
        items = [
            {"name": words(30), "quantity": rng.randint(1, 99), "price": rng.randint(1, 9999) / 100}
            for _ in range(rng.randint(3, 8))
        ]
        return {"customer": words(20), "status": rng.choice(["open", "paid"]), "items": items, "note": words(300)}

    def tree(depth: int) -> Any:
        return {"label": words(12), "children": [tree(less) for less in (depth - 1, 0) if depth]}

    def order_schema(bounded: bool) -> Any:
        def typed(name: str, **bounds: int) -> dict[str, Any]:
            return {"type": name, **(bounds if bounded else {})}

        item = record(
            name=typed("string", minLength=1, maxLength=40),
            quantity=typed("integer", minimum=1, maximum=99),
            price=typed("number", exclusiveMinimum=0),
        )
        return record(
            customer=typed("string", maxLength=60),
            status={"enum": ["open", "paid", "cancelled"]},
            items=typed("array", maxItems=20) | {"items": item},
            note=typed("string", maxLength=500),
        )

    tree_schema = record(label={"type": "string"}, children={"type": "array", "items": {"$ref": "#"}})
    makers: dict[str, tuple[Any, Callable[[], Any]]] = {
        "an order": (order_schema(bounded=False), order),
        "with bounds": (order_schema(bounded=True), order),
        "a deep tree": (tree_schema, lambda: tree(rng.randint(8, 20))),
        "any JSON": (True, order),
    }
    return {
        name: (schema, [json.dumps(make(), indent=2 if index % 2 else None) for index in range(REPLIES)])
        for name, (schema, make) in makers.items()
    }


def measure(binding: Any, cases: dict[str, tuple[Any, list[str]]], clock: Callable[[], float]) -> Iterator[str]:
    """Times the matcher's calls for each token. This function's source is sent to Pyodide, hence its imports."""
    from pyweb.text.grammar import GrammarCompiler, json_value
    from pyweb.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(binding)
    for name, (schema, replies) in cases.items():
        compiler = GrammarCompiler(tokenizer, frozenset({0}), tokenizer.size, [])  # Each case starts cold.
        start = clock()
        compiler.matcher(json_value(schema), [0]).mask()
        setup = clock() - start
        times = []
        for reply in replies:
            matcher, seconds = compiler.matcher(json_value(schema), [0]), []
            for token in tokenizer.encode(reply):
                start = clock()
                mask = matcher.mask()
                matcher.forced()
                matcher.push(token)
                seconds.append(clock() - start)
                assert mask[token // 8] >> token % 8 & 1
            assert matcher.finished
            times.append(seconds)
        warm = sorted(1000 * each for seconds in times[1:] for each in seconds)
        yield (
            f"{name:12} prepared in {setup:.2f} s; first reply {1000 * sum(times[0]):.0f} ms for {len(times[0])} "
            f"tokens; then {sum(warm) / len(warm):.2f} ms a token, 99% within {warm[len(warm) * 99 // 100]:.1f} ms; "
            f"{compiler.masks.held_bytes / 2**20:.0f} MiB held"
        )


def in_chromium(definition: bytes) -> list[str]:
    routes = [Route("/tokenizer.json", Response(definition)), Mount("/", create_app([]))]
    with hosted(Starlette(routes=routes)) as url, blank_page() as page:
        return Python(page, url).run(_IN_PYODIDE.format(measure=inspect.getsource(measure)), cases=cases())


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.masks", description=__doc__)
    cached = Path(tempfile.gettempdir()) / f"pyweb-tokenizer-{TOKENS}.json"
    parser.add_argument("--tokenizer", type=Path, default=cached, help="a tokenizer.json, trained if it is missing")
    parser.add_argument("--only", choices=["native", "browser"])
    options = parser.parse_args()
    if not options.tokenizer.exists():
        make_vocabulary(options.tokenizer)
    definition = options.tokenizer.read_bytes()
    if options.only != "browser":
        binding = NativeTokenizer(MemoryBlob(memoryview(definition)))
        print(f"Natively, in CPU time, with {binding.size:,} tokens", flush=True)
        print(*measure(binding, cases(), time.process_time), sep="\n", flush=True)
    if options.only != "native":
        print("In Pyodide in Chromium, in wall time", *in_chromium(definition), sep="\n")


if __name__ == "__main__":
    main()
