"""Qwen3 with a mixture of experts in place of the MLP, in most layers or all."""

from pyweb.models import qwen3
from pyweb.nn import Blueprint, Config, Decoder, GatedMlp, SparseMlp, layer_windows

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "sliding_window": 4096,
}


def network(config: Config, weights: Blueprint) -> Decoder:
    dense, period = config.get("mlp_only_layers", list, []), config.size("decoder_sparse_step", 1)

    def mlp(module: Blueprint, layer: int) -> GatedMlp | SparseMlp:
        if layer in dense or (layer + 1) % period:
            return GatedMlp(module, config)
        return SparseMlp(module, config, config.size("moe_intermediate_size"), normalized=config.flag("norm_topk_prob"))

    return qwen3.decoder(config, weights, mlp, layer_windows(config, config.flag("use_sliding_window")))
