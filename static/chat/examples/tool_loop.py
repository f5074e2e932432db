"""Lets the model call a function, runs it, and hands the result back.

A small model that was not trained for tools, such as SmolLM2, seldom calls one
unasked, so the first turn requires a call.
"""

import asyncio
import sys
from typing import Literal

import pyweb

QUESTION = "What is the weather in Oslo?"
WEATHER = {"Lima": "19 degrees and cloudy", "Oslo": "3 degrees and snowing"}


def weather(city: Literal["Lima", "Oslo"]) -> str:
    """Tells the weather now.

    Args:
        city: Where to look.
    """
    return WEATHER[city]


def run(name: str, arguments: dict) -> str:
    """Runs one call. An error goes back to the model as text, so that it can try again."""
    try:
        result = {"weather": weather}[name](**arguments)
    except (KeyError, TypeError) as error:
        result = f"That failed: {error!r}"
    print(f"{name}({arguments}) -> {result}")
    return result


async def answer() -> str:
    messages = [{"role": "user", "content": QUESTION}]
    for choice in ["required", "auto", "auto", "auto"]:
        reply = await model.generate(
            messages, tools=[weather], tool_choice=choice, temperature=0, thinking=False, max_tokens=120
        )
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = run(call.name, call.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "The model was still calling tools after four turns."


async def main() -> None:
    print(await answer())


if __name__ == "__main__":  # natively: python tool_loop.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
