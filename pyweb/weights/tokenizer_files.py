"""Merges a checkpoint's other tokenizer files into its `tokenizer.json`, which they overrule as in Transformers."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pyweb.errors import Unsupported
from pyweb.weights.pack import TOKENIZER, max_bytes
from pyweb.weights.parsing import damaged, json_object

ADDED_TOKENS = "added_tokens.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_CLASSES = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
_USUAL_CLASSES |= {"mpnet": "MPNetTokenizer"}
_CLASSLESS = ("granite", "granitemoehybrid", "ministral3", "mistral", "mistral3", "modernbert", "olmo2", "phi3")
"""The model types whose `tokenizer_class` Transformers ignores."""
_ADDITIONAL = "additional_special_tokens"

_Json = dict[str, Any]


def reconciled_tokenizer(files: Mapping[str, bytes], model_type: object, model: str) -> bytes | None:
    """The `tokenizer.json` that gives Transformers' ids, or None if the checkpoint's own does."""
    definition, config, special, added = (
        json_object(files.get(name, b"{}"), f"{model}/{name}", max_bytes(name))
        for name in (TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", ADDED_TOKENS)
    )
    if config.get("split_special_tokens"):
        raise Unsupported(f"split_special_tokens in {model}/tokenizer_config.json is not supported; set it to false")
    # special_tokens_map.json overrules only an old config, and never its additional special tokens.
    if "added_tokens_decoder" not in config:
        additional = config.get(_ADDITIONAL) or special.get(_ADDITIONAL)
        config |= special | {_ADDITIONAL: additional}
    try:
        changes = {"added_tokens": _added_tokens(definition, config, added)} | _stages(definition, config, model_type)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged(f"the tokenizer of {model}", "its files are not laid out as Transformers writes them") from None
    if all(definition.get(name) == value for name, value in changes.items()):
        return None
    return json.dumps(definition | changes).encode()


def _added_tokens(definition: _Json, config: _Json, added: _Json) -> list[_Json]:
    """A token that only another file lists is added too. As in Transformers it gets the next id, not that file's."""
    tokens = {token["content"]: token for token in definition.get("added_tokens", ())}
    named = {token["content"]: token for token in _special_tokens(config)}
    if "added_tokens_decoder" in config:
        listed = [token for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0]))]
    else:
        new = [text for text in sorted(added, key=added.__getitem__) if text not in tokens]
        listed = [{"content": text, "special": text in named} for text in new]
    known = {*tokens, *(token["content"] for token in listed)}
    listed += [token for text, token in named.items() if text not in known]

    is_new = any(token["content"] not in tokens for token in listed)
    vocabulary = definition["model"]["vocab"] if is_new else {}  # Going through it is slow, and seldom needed.
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
    size = max([*ids.values(), *(token["id"] for token in tokens.values())], default=-1) + 1
    for token in listed:
        text, special = token["content"], bool(token.get("special"))
        own = tokens.get(text) or {"id": ids.get(text, size), "content": text}
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS} | {"normalized": token.get("normalized", not special)}
        if text not in tokens or any(own[flag] != flags[flag] for flag in _FLAGS):
            tokens[text] = own | flags | {"special": special or text in named}
        size = max(size, own["id"] + 1)
    return list(tokens.values())


def _special_tokens(config: _Json) -> Iterator[_Json]:
    """The tokens with a role, such as `pad_token`, and then the additional special ones, in Transformers' order."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    roles += [name for name in config if name.endswith("_token") and name not in roles]
    extra, additional = config.get("extra_special_tokens"), config.get(_ADDITIONAL) or []
    more = [*extra.values(), *additional] if isinstance(extra, dict) else extra or additional
    for token in *map(config.get, roles), *more:
        if token and isinstance(token, str | dict):  # `add_bos_token` is a flag.
            yield ({"content": token} if isinstance(token, str) else token) | {"special": True}


def _stages(definition: _Json, config: _Json, model_type: object) -> _Json:
    """The stages that one of Transformers' tokenizer classes builds from its own settings, and not from the file."""
    normalizer, splitter = (definition.get(name) or {"type": None} for name in ("normalizer", "pre_tokenizer"))
    prefix_space = config.get("add_prefix_space")
    match (config.get("tokenizer_class") or _USUAL_CLASSES.get(str(model_type), "")).removesuffix("Fast"):
        case "BertTokenizer" | "MPNetTokenizer" if normalizer["type"] == "BertNormalizer":
            own = {
                "lowercase": config.get("do_lower_case", True),
                "strip_accents": config.get("strip_accents"),
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            }
            return {"normalizer": normalizer | own}
        case "LlamaTokenizer" if model_type == "llama" and definition["model"].get("byte_fallback"):
            scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
            return {"normalizer": None, "pre_tokenizer": _metaspace(scheme, split=False)}
        case "XLMRobertaTokenizer" if definition["model"].get("type", "Unigram") == "Unigram":
            steps = [
                {"type": "WhitespaceSplit"},
                _metaspace("never" if prefix_space is False else "always", split=True),
            ]
            maps = (step for step in normalizer.get("normalizers", [normalizer]) if step["type"] == "Precompiled")
            return {"normalizer": next(maps, None), "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        case "GPT2Tokenizer" | "RobertaTokenizer" if splitter["type"] == "ByteLevel" and model_type not in _CLASSLESS:
            return {"pre_tokenizer": splitter | {"add_prefix_space": bool(prefix_space)}}
    return {}


def _metaspace(prepend_scheme: str, split: bool) -> _Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}
