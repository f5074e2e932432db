"""Granite 3 with a mixture of experts in place of each MLP."""

from pyweb.models import granite
from pyweb.nn import Blueprint, Config, Decoder, SparseMlp

DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def network(config: Config, weights: Blueprint) -> Decoder:
    return granite.decoder(config, weights, lambda layer: experts(config, layer))


def experts(config: Config, layer: Blueprint) -> SparseMlp:
    return SparseMlp(layer / "block_sparse_moe", config, config.size("intermediate_size"), router="router.layer")
