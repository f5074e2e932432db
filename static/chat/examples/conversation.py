"""Holds a conversation. The second turn pays only for its new tokens."""

import asyncio
import sys

import pyweb


async def main() -> None:
    messages = []
    for question in ["Name a planet.", "How far is it from the Sun?"]:
        messages.append({"role": "user", "content": question})
        reply = await model.generate(messages, max_tokens=30)
        messages.append(reply.message)
        print(f"> {question}\n{reply.text}")
        print(f"({reply.usage.cached_tokens} prompt tokens were cached)\n")


if __name__ == "__main__":  # natively: python conversation.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
