"""Qwen3.5 with a mixture of experts in place of each MLP. One more expert, which has a gate, takes every token."""

from pyweb.models import qwen3_5_text
from pyweb.nn import Blueprint, Config, Decoder, GatedMlp, SparseMlp

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def network(config: Config, weights: Blueprint) -> Decoder:
    shared = Config({"intermediate_size": config.size("shared_expert_intermediate_size")}).over(config)

    def mlp(module: Blueprint) -> SparseMlp:
        shared_expert = GatedMlp(module / "shared_expert", shared)
        return SparseMlp(module, config, config.size("moe_intermediate_size"), shared=shared_expert)

    return qwen3_5_text.decoder(config, weights, mlp)
