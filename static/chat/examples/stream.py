"""Prints an answer as the model writes it."""

import asyncio
import sys

import pyweb


async def main() -> None:
    async for piece in model.stream("Why is the sky blue?", max_tokens=60):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":  # natively: python stream.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
