"""One file a family, named after its `model_type`, with a function `network` and perhaps `DEFAULTS` for its config."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config
from pyweb.nn.layers import Decoder, Network
from pyweb.nn.rope import longest_context
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import TensorSpec

__all__ = ["DEFAULT_CONTEXT", "Blueprint", "Decoder", "Network", "build", "wanted_tensors"]

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
DEFAULT_CONTEXT = 8192


def build(
    settings: Mapping[str, Any],
    context: int | None = None,
    embeds: bool = False,
    dash: DashConfig | None = None,
    slots: int = 0,
) -> tuple[Network, Blueprint]:
    """The network that a `config.json` describes, and the list of all that it needs on a device.

    A network that `embeds` has no output head. The layers that `dash` names attend through DASH.
    """
    config = _text_part(Config(settings))
    family = config.choice("model_type", FAMILIES)
    if config.has("quantization_config"):
        method = config.section("quantization_config").get("quant_method", str, "an unnamed method")
        raise Unsupported(f"this checkpoint is quantized with {method}; use one in f32, f16 or bf16, or a GGUF file")
    module = importlib.import_module(f"{__name__}.{family}")
    config = config.over(Config(getattr(module, "DEFAULTS", {})))
    longest = longest_context(config)
    if context is not None and context > longest:
        raise BadArgument(f"a context of {context} tokens is more than this model's {longest}; ask for that or less")
    blueprint = Blueprint(family, context or min(longest, DEFAULT_CONTEXT), embeds, dash, slots)
    return module.network(config, blueprint), blueprint


def wanted_tensors(settings: Mapping[str, Any], embeds: bool = False) -> dict[str, TensorSpec]:
    return build(settings, embeds=embeds)[1].specs


def _text_part(config: Config) -> Config:
    """A multimodal config keeps most of its language model's settings in `text_config`."""
    if not config.has("text_config"):
        return config
    return config.only("tie_word_embeddings", "quantization_config").over(config.section("text_config"))
