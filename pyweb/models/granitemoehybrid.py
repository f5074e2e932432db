"""The Granite 4 models that have no Mamba layers. They are Granite 3 with a fused MLP, and perhaps experts too."""

from pyweb.errors import Unsupported
from pyweb.models import granite, granitemoe
from pyweb.nn import Blueprint, Config, Decoder, GatedMlp
from pyweb.nn.layers import Layer

DEFAULTS = granitemoe.DEFAULTS | {"shared_intermediate_size": 1024}
ATTENTION, MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")


def network(config: Config, weights: Blueprint) -> Decoder:
    kinds = config.layer_types(ATTENTION + MAMBA, config.get("layers_block_type", list, ["mamba"] * config.layers))
    if any(kind in MAMBA for kind in kinds):
        raise Unsupported("Mamba layers are not supported; use a Granite with no -h- in its name, such as 4.0-350m")
    shared = Config({"intermediate_size": config.size("shared_intermediate_size")}).over(config)

    def mlp(layer: Blueprint) -> Layer:
        dense = GatedMlp(layer / "shared_mlp", shared, fused="input_linear", down="output_linear")
        if not config.get("num_local_experts", int):
            return dense
        experts = granitemoe.experts(config, layer)
        return lambda x, residual=None: experts(x, dense(x, residual))

    return granite.decoder(config, weights, mlp, rotates=config.get("position_embedding_type", str, "nope") == "rope")
