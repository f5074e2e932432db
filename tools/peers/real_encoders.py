"""Compares the vectors of real encoders, which are too large for the tests, with those of sentence-transformers.

pip install torch sentence-transformers
python -m tools.peers.real_encoders [HUB_ID ...]
"""

import argparse
import unicodedata

import numpy as np
from sentence_transformers import SentenceTransformer

import pyweb.sync

MODELS = ["FacebookAI/xlm-roberta-base", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
MODELS += ["sentence-transformers/all-mpnet-base-v2"]
TEXTS = [
    "Why is the sky blue?",
    "  Température: 5 °C, 雨\tand\na new line ",
    unicodedata.normalize("NFD", "Tiếng Việt ở Hà Nội, 한국어, ｶﾞｲﾄﾞ"),
    "",
    " ".join(map(str, range(600))),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="HUB_ID")
    for name in parser.parse_args().models:
        expected = SentenceTransformer(name).encode(TEXTS)
        for quant in "f16", "q8":
            with pyweb.sync.load(name, quant=quant, device="cpu") as model:
                found = model.embed(TEXTS, truncate=True)
            errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
            print(f"{name} at {quant}: off by at most {errors.max():.1e} of a vector's length")


if __name__ == "__main__":
    main()
