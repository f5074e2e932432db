"""Measures coverage, soundness and speed on real schemas, beside llguidance, for docs/structured-output.md.

Each line of the file is a schema with its instances: {"name", "schema", "tests": [{"valid", "data"}]}.
"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import referencing

import pyweb
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.text.grammar import GrammarCompiler, Rule, json_value
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.tokenizer import Tokenizer

_WALK_BYTES = 3_000

Step = Callable[[int], bool]
"""Computes the next mask, and takes this token if the mask allows it."""


class Ours:
    def __init__(self, tokenizer: Tokenizer, end: int) -> None:
        self._compiler = GrammarCompiler(tokenizer, frozenset({end}), tokenizer.size, [])
        self._compiler.matcher(json_value(True), [end]).mask()  # A model reads its vocabulary once.
        self._end = end

    def compile(self, schema: Any) -> Rule:
        return json_value(schema)

    def start(self, rule: Rule) -> Step:
        matcher = self._compiler.matcher(rule, [self._end])

        def step(token: int) -> bool:
            if allowed := bool(matcher.mask()[token // 8] >> token % 8 & 1):
                matcher.push(token)
            return allowed

        return step


class Llguidance:
    def __init__(self, definition: str, end: int) -> None:
        import llguidance

        self._matcher, self._tokenizer = llguidance.LLMatcher, llguidance.LLTokenizer(definition, eos_token=end)

    def compile(self, schema: Any) -> Any:
        matcher = self._matcher(self._tokenizer, json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0)
        if matcher.is_error():
            raise pyweb.Unsupported(matcher.get_error())
        return matcher

    def start(self, compiled: Any) -> Step:
        matcher = compiled.deep_copy()
        return lambda token: (
            bool(matcher.compute_bitmask()[token // 8] >> token % 8 & 1) and matcher.consume_token(token)
        )


def measure(engine: Ours | Llguidance, rows: list[Any], encode: Callable[[str], list[int]], verbose: bool) -> str:
    counts, compiling, masking = Counter[str](), [], []
    for row in rows:
        start = time.process_time()
        try:
            compiled = engine.compile(row["schema"])
        except pyweb.Error as error:
            print(f"refused {row['name']}: {error}\n" * verbose, end="")
            continue
        compiling.append(time.process_time() - start)
        for test in row["tests"]:
            step = engine.start(compiled)
            for token in encode(json.dumps(test["data"], ensure_ascii=False)):
                start = time.process_time()
                passed = step(token)
                masking.append(time.process_time() - start)
                if not passed:
                    break
            kind = "valid" if test["valid"] else "invalid"
            counts.update([kind, f"{kind} {'passed' if passed else 'blocked'}"])
            if verbose and passed != test["valid"]:
                print(f"wrong on an instance of {row['name']} that is {kind}")

    def spread(seconds: list[float]) -> str:
        return "median {:.3f} ms, 99% within {:.1f} ms, mean {:.2f} ms".format(
            *1000 * np.percentile(seconds, [50, 99]), 1000 * np.mean(seconds)
        )

    return (
        f"{len(compiling)} of {len(rows)} schemas accepted; {counts['invalid passed']} of {counts['invalid']} invalid "
        f"instances passed; {counts['valid blocked']} of {counts['valid']} valid ones blocked\n"
        f"  compiling: {spread(compiling)}\n  a token's mask: {spread(masking)}"
    )


def random_text(rule: Rule, rng: random.Random) -> str | None:
    """A random text of the rule, which tends to close what it has opened, or None if it grows too long."""
    text = bytearray()
    while len(text) < _WALK_BYTES:
        options = [byte for byte in range(256) if rule.first_bytes >> byte & 1]
        if rule.nullable and (not options or rng.random() < 0.3):
            return text.decode()
        closing = [byte for byte in options if byte in b'"]},@.']
        text.append(rng.choice(closing if closing and rng.random() < 0.2 + len(text) / 1000 else options))
        rule = derivative(rule, bytes(text[-1:]))
    return None


def check_walks(rows: list[Any], count: int) -> str:
    """Validates random texts with the jsonschema package, and with each format that it has a checker for."""
    offline = referencing.Registry()  # By default, jsonschema fetches a $ref that it cannot find.
    rng, ended, invalid = random.Random(0), 0, 0
    for row in rows:
        try:
            rule = json_value(row["schema"])
        except pyweb.Error:
            continue
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        validator = jsonschema.validators.validator_for(row["schema"])(
            row["schema"], format_checker=checker, registry=offline
        )
        for text in filter(None, (random_text(rule, rng) for _ in range(count))):
            ended += 1
            if error := next(validator.iter_errors(json.loads(text)), None):
                invalid += 1
                print(f"invalid walk of {row['name']}: {error.message:.200}")
    return f"{invalid} of {ended} random walks are invalid"


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.real_schemas", description=__doc__)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json, whose last added token stands for the end")
    parser.add_argument("--only", choices=["pyweb", "llguidance", "walks"])
    parser.add_argument("--walks", type=int, default=10, help="for each schema")
    parser.add_argument("--verbose", action="store_true", help="list the refusals and the wrong verdicts")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.schemas.read_bytes().splitlines()]
    definition = options.tokenizer.read_bytes()
    tokenizer = Tokenizer(NativeTokenizer(MemoryBlob(memoryview(definition))))
    end = json.loads(definition)["added_tokens"][-1]["id"]

    def encode(text: str) -> list[int]:
        return [*tokenizer.encode(text, add_special_tokens=False), end]

    if options.only in (None, "pyweb"):
        print("pyweb:", measure(Ours(tokenizer, end), rows, encode, options.verbose), flush=True)
    if options.only in (None, "llguidance"):
        print("llguidance:", measure(Llguidance(definition.decode(), end), rows, encode, options.verbose), flush=True)
    if options.only in (None, "walks"):
        print(check_walks(rows, options.walks))


if __name__ == "__main__":
    main()
