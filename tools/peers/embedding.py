"""Times MiniLM's shape in pyweb and in sentence-transformers, which needs torch with CUDA."""

import random
import string
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyweb.sync
from tools.common.synthetic import write_minilm
from tools.common.trial import overhead_mb, summarize

_TEXTS = 4000
_BATCH = 256


def measure(folder: Path) -> list[tuple[str, str, dict[str, Any]]]:
    """Returns rows of (quantization, runner, result). Texts have 8 to 64 tokens, and tokenizing is timed too."""
    peer, draw = write_minilm(folder), random.Random(0)
    texts = ["".join(draw.choices(string.ascii_lowercase[:20], k=draw.randint(8, 64))) for _ in range(_TEXTS)]
    expected = peer.encode(texts, batch_size=_BATCH)
    theirs = _speed(lambda: peer.encode(texts, batch_size=_BATCH))
    with pyweb.sync.load(folder, device="gpu") as model:
        pyweb.sync._wait(model._inner._engine.tune)
        cosine = float((model.embed(texts) * expected).sum(axis=1).min())
        if not cosine >= 0.999:
            raise SystemExit(f"pyweb's vectors differ from sentence-transformers': a cosine of {cosine}")
        ours = _speed(lambda: model.embed(texts)) | {"cosine": cosine, "overhead_mb": overhead_mb(model._inner._engine)}
    return [("f32", "sentence-transformers", theirs), (model.info.quantization, "native", ours)]


def _speed(embed: Callable[[], object]) -> dict[str, Any]:
    return summarize({"texts_s": [_TEXTS / seconds for seconds in timeit.repeat(embed, "gc.enable()", number=1)]})
