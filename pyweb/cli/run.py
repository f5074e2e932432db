import dataclasses
import importlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pyweb
import pyweb.sync
from pyweb.cli import options, terminal
from pyweb.cli.terminal import as_typed, gather_prompt, notice, read_message
from pyweb.engine.settings import Settings, check_before_loading
from pyweb.host.text_io import read_text
from pyweb.text.grammar.schema import Enforce
from pyweb.text.limits import MAX_TEXT_BYTES, check_count
from pyweb.vision.images import read_image
from pyweb.vision.parts import MAX_IMAGES

_Messages = list[dict[str, Any]]
_sampler_option = partial(typer.Option, rich_help_panel="Sampling (defaults come from the model)", show_default=False)


def run(
    prompt: Annotated[str | None, typer.Argument(help="Piped input is added to it. With neither, chat.")] = None,
    model: options.ModelOption = options.DEFAULT_MODEL,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image to go before the prompt. May repeat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    thinking: Annotated[bool | None, typer.Option(help="Turn a reasoning model's thinking on or off.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in an answer.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer before this text. May repeat.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A file of JSON Schema that the answer must fit.")] = None,
    regex: Annotated[str | None, typer.Option(help="A regular expression that the whole answer must match.")] = None,
    enforce: Annotated[
        Enforce, typer.Option(help="With 'supported', check afterwards what cannot be enforced in the schema.")
    ] = "all",
    temperature: Annotated[float | None, _sampler_option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampler_option(help="Keep this many tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampler_option(help="Keep this much of the probability.")] = None,
    min_p: Annotated[float | None, _sampler_option(help="Keep tokens this likely, next to the best.")] = None,
    repetition_penalty: Annotated[float | None, _sampler_option(help="Above 1, avoid repeating tokens.")] = None,
    presence_penalty: Annotated[float | None, _sampler_option(help="Above 0, avoid the answer's own tokens.")] = None,
    frequency_penalty: Annotated[float | None, _sampler_option(help="The same, for each time they came.")] = None,
    seed: Annotated[int | None, _sampler_option(help="The same seed gives the same answer.")] = None,
    logprobs: Annotated[
        int | None, typer.Option(help="With --json, give each token's log-probability and this many alternatives.")
    ] = None,
    speculate: Annotated[bool, typer.Option(help="Speculative decoding, which changes only the speed.")] = True,
    as_json: options.JsonOption = False,
) -> None:
    """Answer a prompt, or chat."""
    if raw and system is not None:
        raise pyweb.BadArgument("--system needs the chat template, which --raw turns off; leave one of them out")
    if raw and image:
        raise pyweb.BadArgument("--image needs the chat template, which --raw turns off; leave one of them out")
    if logprobs is not None and not as_json:
        raise pyweb.BadArgument("--logprobs are printed only as JSON; add --json, or leave it out")
    text = gather_prompt(prompt)
    history = [] if system is None else [{"role": "system", "content": as_typed(system, "--system")}]
    settings = Settings(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        logprobs=logprobs,
        speculate=speculate,
        stop=[as_typed(each, "--stop") for each in stop or ()],
        raw=raw,
        thinking=thinking,
        schema=None if schema is None else _read_schema(schema),
        regex=None if regex is None else as_typed(regex, "--regex"),
        enforce=enforce,
    )
    check_before_loading(settings)
    check_count(len(image or ()), MAX_IMAGES, "images")
    images = [pyweb.File(path.name, read_image(path, repr(str(path))).data) for path in image or ()]
    chosen = options.LoadOptions(model, adapter, revision, quant, device, context, attention, kv_cache, exact)
    with terminal.progress_bars() as progress:
        loaded = pyweb.sync.load(**chosen._asdict(), progress=progress)
    with loaded:
        if text is None:
            _chat(loaded, history, images, settings, as_json)
            return
        finish_reason = _answer(loaded, history, _question(text, images), settings, as_json).finish_reason
    if finish_reason == "cancelled":
        raise typer.Exit(130)
    if finish_reason == "length" and schema is not None and not as_json:
        raise pyweb.Error("the answer was cut off before its JSON ended; raise --max-tokens, or bound the schema")
    if finish_reason == "length" and regex is not None and not as_json:
        raise pyweb.Error("the answer was cut off before its match ended; raise --max-tokens, or bound the regex")


def _question(text: str, images: Sequence[pyweb.File]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def _answer(
    model: pyweb.sync.Model, history: _Messages, question: dict[str, Any], settings: Settings, as_json: bool
) -> pyweb.Reply:
    """Prints one reply as it streams. Ctrl-C ends the reply early, and keeps its text so far."""
    prompt = question["content"] if settings.get("raw") else [*history, question]
    stream = model.stream(prompt, **settings)
    with suppress(KeyboardInterrupt), stream:
        if as_json:
            list(stream)
        else:
            _show(stream.events(), terminal.printable if settings.get("schema") is None else terminal.printable_json)
    if (reply := stream.reply) is None:
        raise KeyboardInterrupt  # A second Ctrl-C came before the stream had stopped.
    if as_json:
        unasked = ("tool_calls", "logprobs") if reply.logprobs is None else ("tool_calls",)
        fields = {name: value for name, value in dataclasses.asdict(reply).items() if name not in unasked}
        terminal.print_json(fields | {"device": model.info.device})
    else:
        print(flush=True)
    return reply


def _chat(
    model: pyweb.sync.Model, system: _Messages, images: Sequence[pyweb.File], settings: Settings, as_json: bool
) -> None:
    """The images go with the first question, and again with the first after /clear."""
    if images:  # A model that reads only text refuses them now, before a question has been typed.
        model.count_tokens([_question("", images)])
    with suppress(ImportError):
        importlib.import_module("readline")  # Importing it gives input() line editing and a history.
    keys = f"Ctrl-C stops an answer, /clear starts afresh, {terminal.END_OF_INPUT} leaves"
    notice(f"{model.info.name} on {model.info.adapter}. {keys}.")
    history = system
    while True:
        try:
            text = read_message()
            if text.strip() == "/clear":
                history = system
            elif text.strip():
                question = _question(text, images if history is system else ())
                history = [*history, question, _answer(model, history, question, settings, as_json).message]
        except KeyboardInterrupt:
            print(flush=True)
        except EOFError:
            print()
            return
        except pyweb.ContextOverflow as error:
            notice(f"error: {error}; /clear starts afresh")
        except (pyweb.BadArgument, pyweb.InvalidReply) as error:  # One bad message must not end the conversation.
            notice(f"error: {error}")


def _show(events: Iterable[pyweb.Event], escape: Callable[[str], str]) -> None:
    last_kind = None
    try:
        for event in events:
            if event.kind == "reasoning":
                terminal.write_stderr(event.text)
            else:
                if last_kind == "reasoning":
                    terminal.write_stderr("\n\n")
                print(escape(event.text), end="", flush=True)
            last_kind = event.kind
    except pyweb.Error:
        if last_kind:  # End the unfinished line, so that the error starts its own.
            print(flush=True, file=sys.stderr if last_kind == "reasoning" else sys.stdout)
        raise


def _read_schema(path: Path) -> dict[str, Any] | bool:
    text = read_text(path, MAX_TEXT_BYTES)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise pyweb.BadArgument(f"{path} is not JSON ({error}); correct it") from None
    if not isinstance(schema, dict | bool):
        raise pyweb.BadArgument(f'{path} is not a JSON Schema; it should hold an object, such as {{"type": "string"}}')
    return schema
