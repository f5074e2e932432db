"""What a family's `network` function returns."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pyweb import ops
from pyweb.errors import Unsupported
from pyweb.graph import Graph, Value
from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config


class Network(Protocol):
    vocabulary: int
    hidden: int

    def forward(self, graph: Graph) -> Value:
        """The step's rows through every layer: `[rows, hidden]`."""

    def states(self, x: Value) -> Value:
        """From what `forward` gave, the vectors that an embedding is pooled from."""


class Decoder:
    """A token table, a stack of causal blocks, and an output head."""

    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        blocks: Sequence[Callable[[Value], Value]],
        *,
        norm_offset: float = 0.0,
        table_scale: float = 1.0,
    ) -> None:
        config.refuse("use_bidirectional_attention")
        if not config.flag("is_causal", True):
            raise Unsupported("is_causal in config.json is false; pyweb attends in both directions only in BERT models")
        self.vocabulary, self.hidden = config.size("vocab_size"), config.hidden
        self.table, self.table_scale = weights.table("model.embed_tokens", self.vocabulary, self.hidden), table_scale
        self.blocks = blocks
        self.norm = weights.rms_norm("model.norm", self.hidden, config.eps, norm_offset)
        own_head = not (config.flag("tie_word_embeddings") or weights.embeds)
        self.head = ops.Linear(weights.table("lm_head", self.vocabulary, self.hidden) if own_head else self.table)

    def embed(self, graph: Graph) -> Value:
        return ops.embed(graph, self.table, self.table_scale)  # [rows, hidden]

    def forward(self, graph: Graph) -> Value:
        x = self.embed(graph)
        for block in self.blocks:
            x = block(x)
        return x

    def states(self, x: Value) -> Value:
        return self.norm(x).computed()

    def logits(self, x: Value) -> Value:
        return ops.linear(self.norm(x), self.head)  # [rows, vocabulary]
