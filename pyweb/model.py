"""`Model`, a loaded model: generation, logits, embeddings and reranking."""

import itertools
import os
from collections.abc import AsyncIterator, Iterable, Sized
from functools import partial
from typing import Self, Unpack

from pyweb import models
from pyweb.audio.source import Audio
from pyweb.engine.embed import Embedder
from pyweb.engine.engine import Engine
from pyweb.engine.generate_many import answer_all, count_prompts
from pyweb.engine.request import Encoded, Prompt, RequestBuilder
from pyweb.engine.settings import Settings, check_before_loading, check_keywords, checked_progress, whole_number
from pyweb.engine.texts import TextBuilder
from pyweb.engine.transcriber import Transcriber
from pyweb.errors import BadArgument, Error, Unsupported
from pyweb.models.whisper import Whisper
from pyweb.results import Info, Progress, Reply, Transcript, describe
from pyweb.stream import Stream, read_to_end
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_SPEECH_MODEL = "openai/whisper-base"


class Model:
    """A loaded model, which `pyweb.load` returns. Close it, or use `async with`, to free its memory.

    `tokenizer` is the model's tokenizer, with `encode`, `decode`, `token_id` and `size`.
    """

    def __init__(self, pack: Pack, blueprint: models.Blueprint, tokenizer: Tokenizer, engine: Engine) -> None:
        self.tokenizer = tokenizer
        self._engine = engine
        self._process = os.getpid()
        self._pooling = pack.pooling
        self._context = blueprint.context
        if pack.pooling:
            self._embedder = Embedder(engine, blueprint, pack.pooling)
            self._texts = TextBuilder(pack, tokenizer, blueprint.context, engine.vocabulary)
            self._context = self._texts.longest
        self._transcriber: Transcriber | None = None
        if isinstance(network := engine.programs.network, Whisper):
            self._transcriber = Transcriber(engine, network, blueprint, pack, tokenizer)
        tower = sum(tensor.rows * tensor.cols for tensor in pack.tensors.values() if tensor.on_demand)
        self._description = (pack.name, blueprint.family, blueprint.parameters + tower, pack.quant, self._context)
        self._requests = RequestBuilder(pack, tokenizer, engine, self._context)

    @property
    def info(self) -> Info:
        """What the model is, where it runs, and how much GPU memory it has now."""
        workspace = self._engine.workspace
        device = workspace.device.capabilities
        if device.kind == "cpu":
            return Info(*self._description, "cpu", device.adapter, 0)
        tower_bytes = self._engine.vision.workspace.allocated_bytes if self._engine.vision else 0
        return Info(*self._description, "gpu", device.adapter, workspace.allocated_bytes + tower_bytes)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._engine.lock.closed

    async def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """Answers a prompt: a user's message, or a list of OpenAI-style messages.

        For a model that sees, a message's content may be a list with parts such as `{"type": "image", "image": ...}`,
        whose image is a file's bytes, a `Path`, a `pyweb.File`, a Pillow image, an RGB array or a `data:` URL.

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
            chat_template_kwargs: A dict of further variables for the chat template.
            raw: Continues the text as it is, with no chat template.
            continue_message: Continues the last message, which is the assistant's, in place of starting a new one.
            schema: A JSON Schema, or a type such as a dataclass or a Pydantic model, that the answer must fit.
            regex: A regular expression that the whole answer must match.
            enforce: "all" refuses a schema that cannot be enforced whole. "supported" enforces what it can, validates
                the finished reply, and raises `InvalidReply` if that fails.
            tools: Typed functions, or OpenAI's definitions, that the model may ask you to run.
            tool_choice: "auto", "none", "required", or one tool in OpenAI's form.
        """
        return await read_to_end(self.stream(prompt, **settings))

    async def generate_many(
        self, prompts: Iterable[Prompt], progress: Progress | None = None, **settings: Unpack[Settings]
    ) -> list[Reply]:
        """Answers many prompts together, each with the settings of `generate`, and returns the replies in order.

        Prompts are read only as there is room for them, so a generator may give any number. If one is refused, the
        error gives its index, its `replies` holds those that were finished, by index, and the others are cancelled.

        Args:
            progress: Called with `"generate", done, total` as replies end. `total` is 0 if `prompts` has no length.
        """

        async def read() -> AsyncIterator[Prompt]:
            for prompt in prompts:
                yield prompt

        return await self._generate_many(read(), count_prompts(prompts), progress, settings)

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """Answers a prompt piece by piece. It takes the arguments of `generate`.

        Bad arguments are refused at once, but the work begins only when the stream is first read.
        """
        check_keywords(settings)
        self._check_generates()
        self._check_process()
        request = self._requests.request(self._requests.encode(prompt, settings), settings)
        return Stream(self._engine, request, self.tokenizer)

    def count_tokens(self, prompt: Prompt, **settings: Unpack[Settings]) -> int:
        """The number of prompt tokens that `generate` would use with these arguments, template and tools included."""
        check_keywords(settings)
        return len(self._requests.encode(prompt, settings).tokens)

    async def logits(self, token_ids: Iterable[int], last: int | None = None) -> Floats:
        """The logits after each token, as float32 `[tokens, vocabulary]`, or only after the `last` few."""
        self._check_process()
        tokens = self._read_tokens(token_ids)
        rows = len(tokens) if last is None else min(whole_number("last", last, least=1), len(tokens))
        return await self._engine.logits(tokens, rows)

    async def embed(
        self,
        texts: Iterable[str],
        progress: Progress | None = None,
        *,
        kind: str = "document",
        prefix: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """The texts' embeddings, as float32 `[texts, width]`. The model must be a sentence-transformers one.

        The texts are checked ahead of the work on them, so a bad one is refused at once, before any progress.

        Args:
            progress: Called with `"embed", done, total` as texts are finished.
            kind: "query" or "document", which picks the prompt that the model puts before each text.
            prefix: A prompt to use in place of the model's own.
            truncate: Cuts a text that is too long, which is otherwise a `ContextOverflow`.
        """
        vectors, _ = await self._embed(texts, progress, kind, prefix, truncate)
        return vectors

    async def rerank(
        self, query: str, documents: Iterable[str], progress: Progress | None = None, *, truncate: bool = True
    ) -> Floats:
        """How well each document fits the query, as float32 `[documents]`. The model must be a cross-encoder.

        The scores are those of sentence-transformers' `CrossEncoder.predict`, in the documents' order.

        Args:
            progress: Called with `"rerank", done, total` as documents are finished.
            truncate: False makes a pair that is too long a `ContextOverflow`. Otherwise its longer text is cut.
        """
        scores, _ = await self._rerank(query, documents, progress, truncate)
        return scores

    async def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        translate: bool = False,
        *,
        prompt: str | None = None,
        temperature: float = 0.0,
        progress: Progress | None = None,
    ) -> Transcript:
        """Turns a recording of any length into text, with the times of its segments. The model must be a Whisper.

        Args:
            audio: A WAV, FLAC, MP3, Ogg, M4A or WebM file, as bytes, a path or a `pyweb.File`; or floats at 16 kHz.
            language: The code of the spoken language, such as "de". By default it is detected.
            translate: Writes English, whatever is spoken.
            prompt: Text whose spellings and style the transcript should follow, such as a list of names.
            temperature: From 0, which takes the likeliest token, to 1.
            progress: Called with `"transcribe", done, total`, in seconds of the recording.
        """
        if self._transcriber is None:
            raise Unsupported(f"{self.info.name} is not a speech model; use one such as {DEFAULT_SPEECH_MODEL}")
        self._check_process()
        report = checked_progress(progress)
        return await self._transcriber.transcribe(audio, language, translate, prompt, temperature, report)

    async def close(self) -> None:
        """Frees the device's memory. Requests that are under way end with an error."""
        if not self._inherited:
            await self._engine.close()

    def __repr__(self) -> str:
        return f"<Model {describe(self.info)}{', closed' if self.closed else ''}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def _inherited(self) -> bool:
        """Whether this is a forked child, which has a copy of the model but none of the threads that run it."""
        return os.getpid() != self._process

    @property
    def _sees(self) -> bool:
        return self._engine.vision is not None

    def _check_process(self) -> None:
        if self._inherited:
            raise Error("the model was loaded before this process was forked; load it again in this process")

    def _check_generates(self) -> None:
        if self._transcriber:
            raise Unsupported(f"{self.info.name} is a speech model, which answers no prompt; use transcribe")
        if self._pooling:
            kind, method = ("a reranker", "rerank") if self._pooling.reranker else ("an embedding model", "embed")
            raise Unsupported(f"{self.info.name} is {kind}, which generates nothing; use {method}")

    async def _generate_many(
        self, prompts: AsyncIterator[Prompt], total: int, progress: Progress | None, settings: Settings
    ) -> list[Reply]:
        """`generate_many` for prompts that another thread may be reading."""
        check_keywords(settings)
        check_before_loading(settings)
        self._check_generates()
        self._check_process()
        self._engine.lock.check_open()
        return await answer_all(
            lambda each: partial(read_to_end, self.stream(each, **settings)), prompts, total, checked_progress(progress)
        )

    def _read_tokens(self, token_ids: Iterable[int]) -> list[int]:
        self._check_generates()
        if not isinstance(token_ids, Iterable):
            raise BadArgument(f"token_ids must be a list of token ids, not {token_ids!r:.60}")
        if not isinstance(token_ids, Sized):  # an iterator may be endless
            token_ids = itertools.islice(token_ids, self._context + 1)
        tokens = [whole_number("a token id", token, least=0) for token in token_ids]
        self._requests.check_tokens(tokens, room=0)
        return tokens

    async def _embed(
        self, texts: Iterable[str], progress: Progress | None, kind: str, prefix: str | None, truncate: bool
    ) -> tuple[Floats, int]:
        """The vectors, and how many tokens the texts have in all."""
        if self._pooling is None:
            raise Unsupported(
                f"{self.info.name} has no modules.json to say how it is pooled; use a sentence-transformers model"
            )
        if self._pooling.reranker:
            raise Unsupported(f"{self.info.name} is a reranker, which embeds nothing; use rerank")
        self._check_process()
        progress = checked_progress(progress)
        return await self._embedder.embed(self._texts.texts(texts, kind, prefix, truncate), progress)

    async def _rerank(
        self, query: str, documents: Iterable[str], progress: Progress | None, truncate: bool
    ) -> tuple[Floats, int]:
        """The scores, and how many tokens the pairs have in all."""
        if not (self._pooling and self._pooling.reranker):
            raise Unsupported(f"{self.info.name} is not a reranker; use a cross-encoder, such as {DEFAULT_RERANKER}")
        self._check_process()
        progress = checked_progress(progress)
        scores, tokens = await self._embedder.embed(self._texts.pairs(query, documents, truncate), progress)
        return scores[:, 0], tokens

    def _stream(
        self, text: str, tokens: list[int], settings: Settings, end_tokens: frozenset[int] | None = None
    ) -> Stream:
        """A stream whose prompt is already tokens. The benchmark has no `end_tokens`, so that no reply ends early."""
        return Stream(self._engine, self._requests.request(Encoded(text, tokens), settings, end_tokens), self.tokenizer)
