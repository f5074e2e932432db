"""One file a family, named after its `model_type`, with a class called `Network`."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.models.common.layers import Decoder
from pyweb.weights.spec import TensorSpec

__all__ = ["DEFAULT_CONTEXT", "Blueprint", "Decoder", "build", "wanted_tensors"]

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
DEFAULT_CONTEXT = 8192


def build(settings: Mapping[str, Any], context: int | None = None) -> tuple[Decoder, Blueprint]:
    """The network that a `config.json` describes, and the list of all that it needs on a device."""
    config = Config(settings)
    family = config.choice("model_type", FAMILIES)
    if config.has("quantization_config"):
        method = config.section("quantization_config").get("quant_method", str, "an unnamed method")
        raise Unsupported(f"this checkpoint is quantized with {method}; use one in f32, f16 or bf16")
    longest = config.size("max_position_embeddings")
    if context is not None and context > longest:
        raise BadArgument(f"a context of {context} tokens is more than this model's {longest}; ask for that or less")
    blueprint = Blueprint(family, context or min(longest, DEFAULT_CONTEXT))
    return importlib.import_module(f"{__name__}.{family}").Network(config, blueprint), blueprint


def wanted_tensors(settings: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return build(settings)[1].specs
