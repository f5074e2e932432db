"""One file a family, named after its `model_type`, with a function `network` and perhaps `DEFAULTS` for its config."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config, check_supported
from pyweb.nn.head import HEAD_ACTIVATIONS
from pyweb.nn.layers import Decoder, Network
from pyweb.nn.rope import longest_context, usual_context
from pyweb.vision.towers import build_tower, has_tower
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats, TensorSpec
from pyweb.weights.pooling import Pooling

__all__ = ["DEFAULT_CONTEXT", "Blueprint", "Decoder", "Network", "build", "wanted_tensors"]

FAMILIES = sorted(module.name.replace("xlm_", "xlm-") for module in pkgutil.iter_modules(__path__))
DEFAULT_CONTEXT = 8192


def build(
    settings: Mapping[str, Any],
    context: int | None = None,
    embeds: bool = False,
    dash: DashConfig | None = None,
    slots: int = 0,
    pooling: Pooling | None = None,
    kv_cache: str = "f16",
) -> tuple[Network, Blueprint]:
    """The network that a `config.json` describes, and the list of all that it needs on a device.

    A network that `embeds`, as any with a `pooling` does, has no output head.
    The layers that `dash` names attend through DASH.
    """
    config = _text_part(Config(settings))
    family = config.choice("model_type", FAMILIES)
    if config.has("quantization_config"):
        method = config.section("quantization_config").get("quant_method", str, "an unnamed method")
        raise Unsupported(f"this checkpoint is quantized with {method}; use one in f32, f16 or bf16, or a GGUF file")
    module = importlib.import_module(f"{__name__}.{family.replace('-', '_')}")
    config = config.over(Config(getattr(module, "DEFAULTS", {})))
    longest = longest_context(config)
    if context is not None and context > longest:
        raise BadArgument(f"a context of {context} tokens is more than this model's {longest}; ask for that or less")
    context = context or min(usual_context(config), DEFAULT_CONTEXT)
    blueprint = Blueprint(family, context, embeds or bool(pooling), dash, slots, pooling, kv_cache)
    network = module.network(config, blueprint)
    if pooling:
        blueprint.head += _head(pooling, blueprint, network.hidden)
    return network, blueprint


def wanted_tensors(
    settings: Mapping[str, Any], pooling: Pooling | None = None, processor: Mapping[str, Any] | None = None
) -> dict[str, TensorSpec]:
    """With the settings of an image processor, a vision tower's tensors follow the language model's."""
    tower = build_tower(settings, processor)[1].specs if processor and has_tower(settings) else {}
    on_demand = {name: replace(spec, on_demand=True) for name, spec in tower.items()}
    return build(settings, pooling=pooling)[1].specs | on_demand


def _head(pooling: Pooling, weights: Blueprint, width: int) -> Iterator[Callable[[Floats], Floats]]:
    """What sentence-transformers adds to the network: Dense modules, or a reranker's last activation."""
    for dense in pooling.dense:
        activation = check_supported("activation", dense.activation, HEAD_ACTIVATIONS)
        yield weights.dense(f"{dense.folder}/linear", width, dense.outputs, activation, dense.bias)
        width = dense.outputs
    if pooling.reranker:
        yield HEAD_ACTIVATIONS[check_supported("activation", pooling.reranker.activation, HEAD_ACTIVATIONS)]


def _text_part(config: Config) -> Config:
    """A multimodal config keeps most of its language model's settings in `text_config`."""
    if not config.has("text_config"):
        return config
    return config.only("tie_word_embeddings", "quantization_config").over(config.section("text_config"))
