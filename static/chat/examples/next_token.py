"""Ranks the tokens that may come next, from the model's logits."""

import asyncio
import sys

import numpy as np

import pyweb


async def main() -> None:
    prompt = model.tokenizer.encode("The capital of France is")
    (logits,) = await model.logits(prompt, last=1)
    chances = np.exp(logits - logits.max())
    chances /= chances.sum()
    for token in np.argsort(-chances)[:5].tolist():
        print(f"{chances[token]:6.1%}  {model.tokenizer.decode([token])!r}")


if __name__ == "__main__":  # natively: python next_token.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
