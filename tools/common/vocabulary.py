"""Trains a tokenizer as large as a real model's, for timing what depends on the vocabulary."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import tokenizers

TOKENS = 150_000
# Words are split as in Llama 3 and Qwen, so that tokens such as `"},\n` exist.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def make_vocabulary(path: Path) -> None:
    """Trains in another process, with a `tokenizers` from before 1.0, which has no trainers."""
    with tempfile.TemporaryDirectory() as older:
        install = ["install", "--quiet", "--no-deps", f"--target={older}", "tokenizers==0.23.*"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        program = f"from tools.common.vocabulary import train; train({str(path)!r})"
        subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": older})


def train(path: str) -> None:
    """Trains a byte-level BPE on the code, prose and data of this Python's library and packages."""
    folders = {sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")}
    files = sorted(file for folder in folders for file in Path(folder).rglob("*") if file.suffix in (".py", ".json"))
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(WORDS), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<end>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
        max_token_length=128,
        show_progress=False,
    )
    tokenizer.train_from_iterator((file.read_text(errors="ignore")[:100_000] for file in files), trainer)
    assert tokenizer.get_vocab_size() == TOKENS, "too little text here; install the dev extra"
    tokenizer.save(path)
