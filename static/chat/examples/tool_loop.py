"""Lets the model call a function, runs it, and hands the result back.

Qwen and Llama 3 models take tools. The template of others, such as SmolLM2,
has no place for them, so there a schema fills in the arguments instead.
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


async def with_tools() -> str:
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(4):
        reply = await model.generate(messages, tools=[weather], thinking=False, max_tokens=120)
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = run(call.name, call.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "The model was still calling tools after four turns."


async def with_a_schema() -> str:
    schema = {"type": "object", "properties": {"city": {"enum": list(WEATHER)}}, "required": ["city"]}
    prompt = f"{QUESTION}\n\nGive only the question's city, as JSON."
    asked = await model.generate(prompt, schema=schema, temperature=0, thinking=False)
    prompt = f"It is {run('weather', asked.parsed)}.\n\nAnswer from that, in one sentence: {QUESTION}"
    return (await model.generate(prompt, temperature=0, thinking=False, max_tokens=40)).text


async def main() -> None:
    try:
        print(await with_tools())
    except pyweb.Unsupported:
        print(f"{model.info.name} takes no tools, so a schema fills in the arguments.\n")
        print(await with_a_schema())


if __name__ == "__main__":  # natively: python tool_loop.py [MODEL]
    source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = asyncio.run(pyweb.load(source))
    asyncio.run(main())
