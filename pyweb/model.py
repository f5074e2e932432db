"""`Model`, a loaded model: generation, logits and embeddings."""

import itertools
from collections.abc import Iterable, Sized
from typing import Self, Unpack

from pyweb import models
from pyweb.engine.embed import Embedder, longest_text, prepare_texts
from pyweb.engine.engine import Engine
from pyweb.engine.request import Encoded, Prompt, RequestBuilder
from pyweb.engine.settings import Settings, check_keywords, whole_number
from pyweb.errors import BadArgument, Unsupported
from pyweb.results import Info, Reply
from pyweb.stream import Stream
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack


class Model:
    """A loaded model, which `pyweb.load` returns. Close it, or use `async with`, to free its memory.

    `tokenizer` is the model's tokenizer, with `encode`, `decode`, `token_id` and `size`.
    """

    def __init__(self, pack: Pack, blueprint: models.Blueprint, tokenizer: Tokenizer, engine: Engine) -> None:
        self.tokenizer = tokenizer
        self._engine = engine
        self._pooling = pack.pooling
        self._embedder = Embedder(engine, pack.pooling) if pack.pooling else None
        self._context = min(blueprint.context, longest_text(pack, engine)) if pack.pooling else blueprint.context
        self._description = (pack.name, blueprint.family, blueprint.parameters, pack.quant, self._context)
        self._requests = RequestBuilder(pack, tokenizer, engine, self._context)

    @property
    def info(self) -> Info:
        """What the model is, where it runs, and how much GPU memory it has now."""
        workspace = self._engine.workspace
        device = workspace.device.capabilities
        if device.kind == "cpu":
            return Info(*self._description, "cpu", device.adapter, 0)
        return Info(*self._description, "gpu", device.adapter, workspace.allocated_bytes)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._engine.lock.closed

    async def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """Answers a prompt: a user's message, or a list of OpenAI-style messages.

        Sampling settings that are left out or None come from the model's `generation_config.json`.

        Args:
            max_tokens: The longest answer. The default is what is left of the context.
            temperature: 0 is greedy.
            top_k: Keeps this many of the likeliest tokens; 0 keeps all.
            top_p: Keeps the fewest tokens that hold this share of the probability.
            min_p: Keeps the tokens that are at least this likely, relative to the best.
            repetition_penalty: Above 1, makes the tokens of the prompt and the answer so far less likely.
            presence_penalty: From -2 to 2, subtracted from the logit of each token that the answer already has.
            frequency_penalty: The same, once for each time that the answer has the token.
            logit_bias: A dict from token ids to numbers from -100 to 100, which are added to their logits.
            logprobs: Reports each token's log-probability, with this many alternatives (0 to 20), in `Reply.logprobs`.
            speculate: False turns off speculative decoding, which changes the speed but not the answer.
            seed: The same seed gives the same answer, but for near ties.
            stop: A string, or a list of them, before which the answer ends.
            thinking: Turns reasoning on or off, where the chat template has such a switch.
            raw: Continues the text as it is, with no chat template.
            schema: A JSON Schema, or a Pydantic model, that the answer must fit. See `Reply.parsed`.
            tools: Typed functions, or OpenAI's definitions, that the model may ask you to run.
            tool_choice: "auto", "none", "required", or one tool in OpenAI's form.
        """
        async with self.stream(prompt, **settings) as stream:
            async for _ in stream:
                pass
        assert stream.reply is not None
        return stream.reply

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """Answers a prompt piece by piece. It takes the arguments of `generate`.

        Bad arguments are refused at once, but the work begins only when the stream is first read.
        """
        check_keywords(settings)
        self._check_generates()
        request = self._requests.request(self._requests.encode(prompt, settings), settings)
        return Stream(self._engine, request, self.tokenizer)

    def count_tokens(self, prompt: Prompt, **settings: Unpack[Settings]) -> int:
        """The number of prompt tokens that `generate` would use with these arguments, template and tools included."""
        check_keywords(settings)
        return len(self._requests.encode(prompt, settings).tokens)

    async def logits(self, token_ids: Iterable[int], last: int | None = None) -> Floats:
        """The logits after each token, as float32 `[tokens, vocabulary]`, or only after the `last` few."""
        self._check_generates()
        if not isinstance(token_ids, Iterable):
            raise BadArgument(f"token_ids must be a list of token ids, not {token_ids!r:.60}")
        if not isinstance(token_ids, Sized):  # an iterator may be endless
            token_ids = itertools.islice(token_ids, self._context + 1)
        tokens = [whole_number("a token id", token, least=0) for token in token_ids]
        self._requests.check_tokens(tokens, room=0)
        rows = len(tokens) if last is None else min(whole_number("last", last, least=1), len(tokens))
        return await self._engine.logits(tokens, rows)

    async def embed(
        self, texts: Iterable[str], *, kind: str = "document", prefix: str | None = None, truncate: bool = False
    ) -> Floats:
        """The texts' embeddings, as float32 `[texts, width]`. The model must be a sentence-transformers one.

        Args:
            kind: "query" or "document", which picks the prompt that the model puts before each text.
            prefix: A prompt to use in place of the model's own.
            truncate: Cuts a text that is too long, which is otherwise a `ContextOverflow`.
        """
        if self._pooling is None or self._embedder is None:
            raise Unsupported(
                f"{self.info.name} has no modules.json to say how it is pooled; use a sentence-transformers model"
            )
        prepared = await prepare_texts(texts, self._pooling, self.tokenizer, self._context, kind, prefix, truncate)
        return await self._embedder.embed(prepared)

    async def close(self) -> None:
        """Frees the device's memory. Requests that are under way end with an error."""
        await self._engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _check_generates(self) -> None:
        if self._pooling:
            raise Unsupported(f"{self.info.name} is an embedding model, which generates nothing; use embed")

    def _stream(self, text: str, tokens: list[int], settings: Settings, end_tokens: frozenset[int]) -> Stream:
        """A stream for the benchmark, whose prompts are tokens and whose replies must not end early."""
        return Stream(self._engine, self._requests.request(Encoded(text, tokens), settings, end_tokens), self.tokenizer)
