"""Continues one text at three temperatures."""

import asyncio
import sys

import pyweb


async def main() -> None:
    text = "The best thing about winter is"
    for heat in (0, 0.7, 1.5):
        reply = await model.generate(text, raw=True, temperature=heat, max_tokens=16)
        print(f"{heat:3}  {text + reply.text!r}")


if __name__ == "__main__":  # natively: python temperatures.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
