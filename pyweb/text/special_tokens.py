"""The tokens that `tokenizer_config.json` gives a name, such as `eos_token`."""

from collections.abc import Mapping
from typing import Any


def named_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """What Transformers calls `special_tokens_map`."""
    entries = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(tokenizer_config.get(group), Mapping):  # as a list, it names nothing
            entries |= tokenizer_config[group]
    # Older files hold {"content": "</s>", "lstrip": false, ...}. Flags such as `add_bos_token` are not tokens.
    contents = {name: token.get("content") if isinstance(token, Mapping) else token for name, token in entries.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}
