"""The keyword arguments of `generate` and `stream`: their defaults and their checks."""

import contextvars
import math
import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from pyweb.errors import BadArgument, LoadError, about
from pyweb.host.notebook import default_progress
from pyweb.nn.ops.sampler import MAX_BIASES, MAX_LOGPROBS, Sampling
from pyweb.results import Progress
from pyweb.text.chat import THINKING_SWITCHES
from pyweb.text.grammar.schema import Enforce
from pyweb.text.limits import check_nested_size
from pyweb.text.stops import StopStrings
from pyweb.text.structure import Structure, json_structure, regex_structure
from pyweb.text.tools.definitions import ToolSet, as_tool_set

_MODEL_DEFAULTS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
"""The settings that Transformers reads from a `generation_config.json`."""


class Settings(TypedDict, total=False):
    """The keywords that docs/api.md describes. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    speculate: bool | None
    stop: str | Sequence[str] | None
    raw: bool | None
    continue_message: bool | None
    thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    schema: object
    regex: str | None
    enforce: Enforce | None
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
    answer_structure(settings)
    continues_message(settings)
    speculates(settings)
    template_variables(settings)


def checked_progress(progress: Progress | None) -> Progress:
    if progress is not None and not callable(progress):
        raise BadArgument(f"progress must be a function of stage, done and total, not {progress!r:.60}")
    if progress is None:
        return default_progress()
    # A batch reports from a task that its callers share, and `pyweb.progress` finds its page's call by the context.
    context = contextvars.copy_context()
    return lambda *report: context.copy().run(progress, *report)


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


@about("speculate")
def speculates(settings: Settings) -> bool:
    return _flag("speculate", settings.get("speculate")) is not False


@about("enforce")
def enforcement(settings: Settings) -> Enforce:
    if (given := settings.get("enforce")) not in (None, "all", "supported"):
        raise BadArgument(f'enforce must be "all" or "supported", not {given!r:.60}')
    return given or "all"


def answer_structure(settings: Settings) -> Structure | None:
    schema, regex, enforce = settings.get("schema"), settings.get("regex"), enforcement(settings)
    if regex is None:
        with about("schema"):
            return None if schema is None else json_structure(schema, enforce)
    with about("regex"):
        if schema is not None or tool_set(settings):
            raise BadArgument("regex is for the whole answer, so it cannot go with a schema or tools; leave one out")
        return regex_structure(regex, bool(settings.get("raw")))


@about("continue_message")
def continues_message(settings: Settings) -> bool:
    given = _flag("continue_message", settings.get("continue_message"))
    if given and settings.get("raw"):
        raise BadArgument("continue_message needs the chat template, which raw=True turns off; leave one of them out")
    for name in "schema", "regex":
        if given and settings.get(name) is not None:
            raise BadArgument(
                f"continue_message gives part of an answer, and a {name} needs it all; leave one of them out"
            )
    return bool(given)


@about("chat_template_kwargs")
def template_variables(settings: Settings) -> dict[str, Any]:
    """The caller's variables for the chat template, with any switch for reasoning as `thinking`."""
    if (given := settings.get("chat_template_kwargs")) is None:
        return {"thinking": settings.get("thinking")}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise BadArgument(f"chat_template_kwargs must be a dict from names to values, not {given!r:.60}")
    if given and settings.get("raw"):
        raise BadArgument("chat_template_kwargs is for the chat template, which raw=True turns off; leave one out")
    if taken := sorted(given.keys() & {"messages", "tools", "chat_template"}):
        raise BadArgument(f"chat_template_kwargs cannot replace the {taken[0]}; leave that out")
    check_nested_size(given, "chat_template_kwargs")
    switches = {_flag(name, given.get(name)) for name in THINKING_SWITCHES} | {
        _flag("thinking", settings.get("thinking"))
    }
    if {True, False} <= switches:
        raise BadArgument("chat_template_kwargs and another setting turn reasoning both on and off; give one of them")
    return {**given, "thinking": next(iter(switches - {None}), None)}


def tool_set(settings: Settings) -> ToolSet | None:
    tools, choice, enforce = settings.get("tools"), settings.get("tool_choice"), enforcement(settings)
    with about("tools"):  # The tools are read alone first, so that an error names the right one of the two keywords.
        unchosen = as_tool_set(tools, None, enforce)
    with about("tool_choice"):
        return unchosen if choice is None else as_tool_set(tools, choice, enforce)


def default_sampling(generation_config: Mapping[str, Any]) -> Sampling:
    given = {name: generation_config.get(name) for name in _MODEL_DEFAULTS}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return resolve_sampling(given, Sampling(temperature=0.7, top_p=0.9))
    except BadArgument as error:
        raise LoadError(f"in the model's generation_config.json, {error}") from None


def resolve_sampling(settings: Mapping[str, Any], defaults: Sampling) -> Sampling:
    def given(name: str) -> object:
        return getattr(defaults, name) if settings.get(name) is None else settings[name]

    def number(name: str, least: float, most: float) -> float:
        with about(name):
            return _number(name, given(name), least, most)

    def whole(name: str, least: float = -math.inf) -> int:
        with about(name):
            return whole_number(name, given(name), least)

    return Sampling(
        temperature=number("temperature", 0, 1e6),
        top_k=whole("top_k", least=0),
        top_p=number("top_p", 0, 1),
        min_p=number("min_p", 0, 1),
        repetition_penalty=number("repetition_penalty", 1e-3, 1e3),
        presence_penalty=number("presence_penalty", -2, 2),
        frequency_penalty=number("frequency_penalty", -2, 2),
        logit_bias=_logit_bias(settings.get("logit_bias")),
        seed=secrets.randbits(64) if settings.get("seed") is None else whole("seed"),
        logprobs=_logprobs(settings.get("logprobs")),
    )


@about("logit_bias")
def _logit_bias(given: object) -> tuple[tuple[int, float], ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise BadArgument(f"logit_bias must be a dict from token ids to numbers, not {given!r:.60}")
    if len(given) > MAX_BIASES:
        raise BadArgument(f"logit_bias has {len(given):,} tokens; give at most {MAX_BIASES:,}")
    return tuple(
        (whole_number("a token id in logit_bias", token, least=0), _number("a bias in logit_bias", bias, -100, 100))
        for token, bias in given.items()
    )


@about("logprobs")
def _logprobs(given: object) -> int | None:
    if given is not None and (count := whole_number("logprobs", given, least=0)) > MAX_LOGPROBS:
        raise BadArgument(f"logprobs asks for {count} alternatives to each token; ask for at most {MAX_LOGPROBS}")
    return None if given is None else count


def _flag(name: str, value: object) -> bool | None:
    if not isinstance(value, bool | None):
        raise BadArgument(f"{name} must be True or False, not {value!r:.60}")
    return value


def _number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or not value <= most:
        raise BadArgument(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.60}")
    return float(value)
