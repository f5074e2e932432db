"""MPNet: RoBERTa with no token types, and a learnt bias on each attention score by the two tokens' distance."""

import numpy as np

from pyweb.errors import LoadError
from pyweb.models import bert, roberta
from pyweb.nn import Blueprint, Config, head_shape
from pyweb.nn.graph import Tensor

DEFAULTS = bert.DEFAULTS | {"relative_attention_num_buckets": 32}


class Block(bert.Block):
    attention_modules = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"
    # As in T5, each distance up to 8 has a bucket, and the rest share eight that widen by a factor of the root of 2.
    bias_buckets = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class Encoder(bert.Encoder):
    def _segments(self, weights: Blueprint, config: Config) -> list[Tensor]:
        shape = 1, self.hidden
        return [weights.constant("no segment", shape, lambda: np.zeros(shape, np.float32))]

    def _blocks(self, weights: Blueprint, config: Config) -> list[bert.Block]:
        buckets, used = config.size("relative_attention_num_buckets"), 2 * len(Block.bias_buckets)
        if buckets < used:
            raise LoadError(f"relative_attention_num_buckets in config.json is {buckets}; it must be at least {used}")
        bias = weights.array("relative_attention_bias.weight", buckets, head_shape(config)[0])
        return [Block(weights / f"layer.{i}", config, bias) for i in range(config.layers)]


def network(config: Config, weights: Blueprint) -> bert.Encoder:
    config = Config({"pad_token_id": 1}).over(config)  # Transformers counts positions from it, whatever a config says.
    return roberta.network(config, weights, Encoder)
