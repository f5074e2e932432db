"""The keyword arguments of `generate` and `stream`: their defaults and their checks."""

import math
import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from pyweb.errors import BadArgument, LoadError, about
from pyweb.nn.ops.sampler import Sampling
from pyweb.text.grammar import Rule, as_schema, json_value
from pyweb.text.stops import StopStrings
from pyweb.text.tools.definitions import ToolSet, as_tool_set


class Settings(TypedDict, total=False):
    """The keywords that docs/api.md describes. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    raw: bool | None
    thinking: bool | None
    schema: Mapping[str, Any] | type | bool | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None


def check_keywords(settings: Settings) -> None:
    if unknown := sorted(settings.keys() - Settings.__optional_keys__):
        raise BadArgument(f"there is no setting {unknown[0]!r}; use one of {', '.join(Settings.__annotations__)}")


def check_before_loading(settings: Settings) -> None:
    """Runs the checks that need no model, so that a mistake is reported before a long download."""
    token_limit(settings, room=1)
    resolve_sampling(settings, Sampling())
    stop_strings(settings)
    schema_rule(settings)


def whole_number(name: str, value: object, least: float = -math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise BadArgument(f"{name} must be a whole number{bound}, not {value!r:.60}")
    return int(value)


@about("max_tokens")
def token_limit(settings: Settings, room: int) -> int:
    asked = settings.get("max_tokens")
    return room if asked is None else min(room, whole_number("max_tokens", asked, least=1))


@about("stop")
def stop_strings(settings: Settings) -> StopStrings:
    return StopStrings(() if (stop := settings.get("stop")) is None else stop)


def schema_rule(settings: Settings) -> Rule | None:
    if (schema := settings.get("schema")) is None:
        return None
    if settings.get("stop"):
        with about("stop"):
            raise BadArgument("stop could end an answer before it fits its schema; leave one of them out")
    with about("schema"):
        return json_value(as_schema(schema))


def tool_set(settings: Settings) -> ToolSet | None:
    tools, choice = settings.get("tools"), settings.get("tool_choice")
    with about("tools"):  # The tools are read alone first, so that an error names the right one of the two keywords.
        unchosen = as_tool_set(tools, None)
    with about("tool_choice"):
        return unchosen if choice is None else as_tool_set(tools, choice)


def default_sampling(generation_config: Mapping[str, Any]) -> Sampling:
    given = dict(generation_config, seed=None)
    if given.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return resolve_sampling(given, Sampling(temperature=0.7, top_p=0.9))
    except BadArgument as error:
        raise LoadError(f"in the model's generation_config.json, {error}") from None


def resolve_sampling(settings: Mapping[str, Any], defaults: Sampling) -> Sampling:
    def given(name: str) -> object:
        return getattr(defaults, name) if settings.get(name) is None else settings[name]

    def number(name: str, least: float, most: float) -> float:
        value = given(name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or not value <= most:
            with about(name):
                raise BadArgument(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.60}")
        return float(value)

    def whole(name: str, least: float = -math.inf) -> int:
        with about(name):
            return whole_number(name, given(name), least)

    return Sampling(
        temperature=number("temperature", 0, 1e6),
        top_k=whole("top_k", least=0),
        top_p=number("top_p", 0, 1),
        min_p=number("min_p", 0, 1),
        repetition_penalty=number("repetition_penalty", 1e-3, 1e3),
        seed=secrets.randbits(64) if settings.get("seed") is None else whole("seed"),
    )
