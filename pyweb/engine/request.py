"""Turns a prompt and its settings into a request that a stream can run."""

from collections import abc
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from pyweb.engine.engine import Engine
from pyweb.engine.sequence import Sequence
from pyweb.engine.settings import (
    Settings,
    answer_structure,
    continues_message,
    default_sampling,
    resolve_sampling,
    speculates,
    stop_strings,
    template_variables,
    token_limit,
    tool_set,
)
from pyweb.errors import BadArgument, ContextOverflow, Unsupported, about
from pyweb.results import Reply
from pyweb.text import reasoning
from pyweb.text.chat import ChatTemplate
from pyweb.text.control_tokens import ControlTokens
from pyweb.text.detokenizer import Detokenizer
from pyweb.text.grammar import GrammarCompiler, Rule
from pyweb.text.grammar.schema import fault_finder
from pyweb.text.messages import as_messages
from pyweb.text.output_parser import OutputParser
from pyweb.text.stops import end_token_ids, message_ends
from pyweb.text.structure import Structure
from pyweb.text.tokenizer import Tokenizer, added_tokens, encode_with_one_bos
from pyweb.text.tools.definitions import ToolSet
from pyweb.text.tools.grammar import reply_rule
from pyweb.text.tools.parser import ToolCallParser
from pyweb.text.tools.prompting import Calling, detect_calling
from pyweb.vision.parts import Part, Placement, PromptImage, take_images
from pyweb.vision.towers import has_tower, wants_parts
from pyweb.weights.pack import Pack

Prompt = str | abc.Sequence[abc.Mapping[str, Any]]
"""A user's message, or a conversation of OpenAI-style messages."""


@dataclass(frozen=True)
class Request:
    sequence: Sequence
    output_parser: OutputParser
    structure: Structure | None
    constrained_tools: ToolSet | None

    def fault(self, reply: Reply) -> str | None:
        """Why a finished reply is invalid in a way that its grammar could not prevent, or None if it is valid."""
        if self.structure and reply.finish_reason == "stop" and (found := self.structure.fault(reply.text)):
            return f"the answer is invalid, since {found}"
        tools = self.constrained_tools.tools if self.constrained_tools else {}
        for call in reply.tool_calls:
            tool = tools.get(call.name)
            if tool and tool.enforce == "supported" and (found := fault_finder(tool.parameters)(call.arguments)):
                return f"the call to {call.name} is invalid, since {found}"
        return None


class Encoded(NamedTuple):
    """A prompt after the chat template and the tokenizer, with the tools that it shows to the model."""

    text: str
    tokens: list[int]
    tools: ToolSet | None = None
    continued: str | None = None
    """The content of the assistant's message that the reply goes on from."""
    images: abc.Sequence[PromptImage] = ()


class RequestBuilder:
    def __init__(self, pack: Pack, tokenizer: Tokenizer, engine: Engine, context: int) -> None:
        self._tokenizer, self._engine, self._context = tokenizer, engine, context
        self._pack, self._embeds = pack, pack.pooling is not None
        self._template = ChatTemplate(pack.chat_template, pack.tokenizer_config, wants_parts(pack.config))
        self._marks = reasoning.marks_of(self._template, tokenizer)
        self._tags_answers = reasoning.tags_answers(self._template)
        self._sampling = default_sampling(pack.generation_config)
        self._end_tokens = end_token_ids(pack.config, pack.generation_config, pack.tokenizer_config, tokenizer)

    def encode(self, prompt: Prompt, settings: Settings) -> Encoded:
        """Renders the chat template, unless the prompt is raw, and tokenizes the result."""
        tools, continues, variables = tool_set(settings), continues_message(settings), template_variables(settings)
        if settings.get("raw") or self._embeds:
            if tools:
                raise BadArgument("tools need the chat template, which raw=True turns off; leave one of them out")
            if not isinstance(prompt, str):
                raise BadArgument(
                    "raw=True takes a text to continue, not messages; leave it out to use the chat template"
                )
            tokens = self._tokenizer.encode(prompt) if self._embeds else encode_with_one_bos(self._tokenizer, prompt)
            return Encoded(prompt, tokens)
        with about("prompt"):
            marked, parts = take_images(prompt)
            given, placement = as_messages(marked), self._placement(parts) if parts else None
            messages = [self._control_tokens.escape(each, placement.token if placement else None) for each in given]
        continued = self._continued(messages[-1], tools) if continues else None
        definitions = None
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            with about("prompt", BadArgument):
                messages, definitions = self._calling.prepare(messages, tools)
        render = self._template.render_unfinished if continues else self._template.render_fitted
        with about("chat_template", Unsupported):
            rendered = render(messages, tools=definitions, **variables)
            rendered = placement.expand(rendered) if placement else rendered
        text, tokens = self._control_tokens.encode(rendered)
        return Encoded(text, tokens, tools, continued, placement.locate(tokens) if placement else ())

    def request(self, prompt: Encoded, settings: Settings, end_tokens: frozenset[int] | None = None) -> Request:
        text, tokens, tools, continued, images = prompt
        end_tokens = self._end_tokens if end_tokens is None else end_tokens
        self._engine.lock.check_open()
        self.check_tokens(tokens, room=1, images=images)
        max_tokens = token_limit(settings, room=self._context - len(tokens))
        sampling = resolve_sampling(settings, self._sampling)
        if (biased := max(dict(sampling.logit_bias), default=0)) >= (size := self._engine.programs.sampler.vocabulary):
            with about("logit_bias"):
                raise BadArgument(f"logit_bias names the token {biased}; this model's ids are 0 to {size - 1}")
        stops = stop_strings(settings)
        marks = None if settings.get("raw") else self._marks
        tagged = self._tags_answers and not settings.get("raw")
        parser = reasoning.TaggedAnswerParser if tagged else reasoning.ReasoningParser
        reasoning_parser = parser(text, marks, continued or "")
        structure, rule = self.compile(settings, reasoning_parser)
        with about("tools" if structure is None else "schema"):
            matcher = None if rule is None else self._grammars.matcher(rule, tokens)

        shown = self._tags if rule is not None or tools else marks.tags if marks else ()
        tool_parser = None
        if tools:
            tool_parser = ToolCallParser(
                self._calling.format, tools, constrained=rule is not None, among_text=structure is None
            )
        named = stops.tokens_within(self._special_tokens) if settings.get("stop") else {}
        stop_tokens = {token_id: token for token_id, token in named.items() if token in stops or token not in shown}
        mid_text = bool(text if settings.get("raw") else continued)
        detokenizer = Detokenizer(self._tokenizer, [*shown, *stop_tokens.values()], mid_text)
        output_parser = OutputParser(detokenizer, reasoning_parser, tool_parser, stops, stop_tokens)
        boundaries = message_ends(tokens, end_tokens, self._tokenizer)
        speculate = speculates(settings)
        sequence = Sequence(tokens, max_tokens, sampling, end_tokens, matcher, boundaries, speculate, images)
        return Request(sequence, output_parser, structure, tools if matcher else None)

    def compile(self, settings: Settings, parser: reasoning.ReasoningParser) -> tuple[Structure | None, Rule | None]:
        """The answer's structure and the reply's grammar. Any thread may call this.

        Equal rules are one object, so while the result is kept, a request with these settings compiles nothing again.
        """
        structure, tools = answer_structure(settings), tool_set(settings)
        if tools and self._calling.described_in:  # The model was not trained to write these calls.
            tools = replace(tools, strict=True)
        with about("tools"):
            return structure, reply_rule(parser, structure, (self._calling.format, tools) if tools else None)

    @about("prompt", BadArgument)
    @about("context", ContextOverflow)
    def check_tokens(self, tokens: list[int], room: int, images: abc.Sequence[PromptImage] = ()) -> None:
        """Checks that the model knows these tokens, and that they fit in its context with `room` more."""
        if not tokens:
            raise BadArgument("the prompt has no tokens; give it at least one")
        if len(tokens) + room > self._context:
            of_images = f", {sum(len(image.positions) for image in images)} of them for images," if images else ""
            shorten = "give fewer or smaller images" if images else "shorten the prompt"
            raise ContextOverflow(
                f"the prompt has {len(tokens)} tokens{of_images} and the context holds {self._context}"
                f"{', the answer included' if room else ''}; {shorten} or load with a larger context"
            )
        if max(tokens) >= (vocabulary := self._engine.vocabulary):
            raise BadArgument(f"there is no token {max(tokens)}; this model's ids are 0 to {vocabulary - 1}")

    def _placement(self, parts: abc.Sequence[Part]) -> Placement:
        if self._engine.vision:
            return Placement(parts, self._engine.vision.tower, self._tokenizer)
        name, image = self._pack.name, f"the prompt has the image {parts[0].name}"
        if not has_tower(self._pack.config):
            raise Unsupported(f"{image}, and {name} reads only text; leave it out, or use a model such as SmolVLM")
        raise Unsupported(
            f"{image}, and this pack of {name} was made without its vision tower; if an earlier release made it, "
            "`pyweb cache remove` it or convert it again, or else load a whole checkpoint, with sound image settings"
        )

    @about("continue_message", BadArgument)
    def _continued(self, message: abc.Mapping[str, Any], tools: ToolSet | None) -> str:
        """The content of the last message, if a reply can go on from it."""
        content: str = message["content"]
        if message["role"] != "assistant":
            raise BadArgument(
                f"continue_message goes on from the assistant's message, but the last one is the {message['role']}'s; "
                "end the messages with the start of the answer"
            )
        if message.get("tool_calls") or (tools and any(tag in content for tag in self._calling.format.opening_tags)):
            raise BadArgument("continue_message cannot go on from a tool call; use tool_choice to ask for a call")
        return content

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._template, self._end_tokens)

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {token_id: token for token_id, token, special in added_tokens(self._tokenizer) if special}

    @cached_property
    @about("chat_template")
    def _calling(self) -> Calling:
        return detect_calling(self._template)

    @cached_property
    def _tags(self) -> tuple[str, ...]:
        """The special tokens, such as <think>, that the grammar and the detokenizer must both read as plain text."""
        tags: tuple[str, ...] = self._marks.tags if self._marks else ()
        with suppress(Unsupported):  # A model with no chat template can still follow a schema.
            tags += self._calling.format.tags
        return tags

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._end_tokens, self._engine.programs.sampler.vocabulary, self._tags)
