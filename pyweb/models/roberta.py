"""RoBERTa: BERT, with positions that count from just past the padding token's id, and another classifier."""

from pyweb.errors import LoadError
from pyweb.models import bert
from pyweb.nn import Blueprint, Config

DEFAULTS = bert.DEFAULTS | {"pad_token_id": 1}


def network(config: Config, weights: Blueprint, kind: type[bert.Encoder] = bert.Encoder) -> bert.Encoder:
    first, positions = config.get("pad_token_id", int) + 1, config.size("max_position_embeddings")
    if not 0 < first < positions:
        raise LoadError(f"pad_token_id in config.json is {first - 1}, which leaves the model no positions; correct it")
    weights.context = min(weights.context, positions - first)
    encoder = kind(weights, config, first)
    if weights.reranks:
        own, hidden = weights / "classifier", config.hidden
        weights.head += [own.dense("dense", hidden, hidden, "tanh"), own.dense("out_proj", hidden, 1)]
    return encoder
