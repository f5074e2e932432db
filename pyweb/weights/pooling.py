"""Reads a sentence-transformers model's settings for pooling, prompts and truncation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyweb.errors import LoadError, Unsupported
from pyweb.weights.parsing import damaged, is_count, json_object, json_value

POOLING_FILES = _MODULES, _POOLING, _TRANSFORMER, _PROMPTS = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_TOKENIZER = "tokenizer_config.json"
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}
"""The supported pooling modes, keyed by the `pooling_mode_*` flag that older files use for each."""


@dataclass(frozen=True)
class Pooling:
    mode: str
    includes_prompt: bool
    normalize: bool
    lowercase: bool
    max_seq_length: int | None
    truncates_left: bool
    width: int | None
    """`truncate_dim`: how many leading dimensions of an embedding are kept. None keeps all."""
    prompts: Mapping[str, str]
    """The prefix for each kind of text, `query` and `document`."""


def read_pooling(files: Mapping[str, bytes], model: str) -> Pooling | None:
    """Returns None for a model with no modules.json, which is not made for embedding."""
    if _MODULES not in files:
        return None
    modules = _module_names(files[_MODULES], f"{model}/{_MODULES}")
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise Unsupported(
            f"{model} is made of the modules {', '.join(modules)!r:.100}; pyweb runs Transformer, Pooling and Normalize"
        )
    if _POOLING not in files:
        raise LoadError(f"{model} lacks {_POOLING}, which says how it is pooled; download the model again")
    pooling, transformer, prompts, tokenizer = (
        json_object(files.get(name, b"{}"), f"{model}/{name}") for name in (*POOLING_FILES[1:], _TOKENIZER)
    )
    max_seq_length = transformer.get("max_seq_length")
    if max_seq_length is not None and not (is_count(max_seq_length) and max_seq_length > 2):
        raise damaged(f"{model}/{_TRANSFORMER}", "its max_seq_length is not a number of tokens")
    width = prompts.get("truncate_dim")
    if width is not None and not (is_count(width) and width > 0):
        raise damaged(f"{model}/{_PROMPTS}", "its truncate_dim is not a width")
    return Pooling(
        mode=_mode(pooling, model),
        includes_prompt=bool(pooling.get("include_prompt", True)),
        normalize="Normalize" in modules,
        lowercase=bool(transformer.get("do_lower_case")),
        max_seq_length=max_seq_length,
        truncates_left=tokenizer.get("truncation_side") == "left",
        width=width,
        prompts=_prompts(prompts, f"{model}/{_PROMPTS}"),
    )


def _module_names(data: bytes, where: str) -> list[str]:
    try:
        return [module["type"].rpartition(".")[2] for module in json_value(data, where)]
    except (TypeError, KeyError, AttributeError):
        raise damaged(where, "it is not a list of modules") from None


def _mode(pooling: Mapping[str, Any], model: str) -> str:
    flags = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True and "_mode_" in name]
    named = pooling.get("pooling_mode") or [_MODES.get(flag, flag) for flag in flags] or "mean"
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES.values():
        raise Unsupported(f"{model} pools by {mode!r:.60}; pyweb pools by one of {', '.join(_MODES.values())}")
    return mode


def _prompts(config: Mapping[str, Any], where: str) -> dict[str, str]:
    prompts = config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise damaged(where, "its prompts are not texts by name")
    names = {"query": ["query"], "document": ["document", "passage", "corpus"]}
    default = str(config.get("default_prompt_name"))
    return {kind: next((prompts[n] for n in (*own, default) if n in prompts), "") for kind, own in names.items()}
