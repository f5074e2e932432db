"""Whisper checkpoints with random weights, and sounds to give them. Writing one needs torch and Transformers."""

from pathlib import Path
from typing import Any

import numpy as np

LANGUAGES = ("en", "de", "ja")
_TASKS = ("translate", "transcribe", "startoflm", "startofprev", "nocaptions", "notimestamps")
SPECIAL = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *LANGUAGES, *_TASKS)]


def syllables(seconds: float, seed: int = 0) -> np.ndarray:
    """Gliding tones that swell four times a second, over faint noise, at 16 kHz."""
    random, count = np.random.default_rng(seed), round(seconds * 16_000)
    time = np.arange(count) / 16_000
    pitch = np.interp(
        time, np.arange(0, seconds + 0.25, 0.25)[: int(seconds * 4) + 1], random.uniform(100, 900, int(seconds * 4) + 1)
    )
    phase = 2 * np.pi * np.cumsum(pitch) / 16_000
    tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3, 5))
    return (
        0.2 * tone * np.sin(4 * np.pi * time) ** 2 * (1.3 + np.sin(5 * time)) + random.normal(0, 0.002, count)
    ).astype("f4")


def random_whisper(folder: Path, text_tokens: int, **shape: Any) -> Any:
    """Writes a tokenizer of Whisper's layout, and returns Transformers' model for it, which is yet to be saved."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"Ġword{i}" for i in range(text_tokens - len(alphabet)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    ids = {name.strip("<|>"): text_tokens + i for i, name in enumerate(SPECIAL)}
    ends = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    vocabulary = text_tokens + len(SPECIAL) + shape["max_source_positions"] + 1
    config = transformers.WhisperConfig(vocab_size=vocabulary, begin_suppress_tokens=None, **ends, **shape)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ends,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in LANGUAGES},
        task_to_id={task: ids[task] for task in _TASKS[:2]},
        no_timestamps_token_id=ids["notimestamps"],
        max_initial_timestamp_index=50,
        max_length=config.max_target_positions,
        suppress_tokens=[*range(ids["startoftranscript"], ids["notimestamps"])],
    )
    return model
