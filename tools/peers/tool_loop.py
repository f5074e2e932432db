"""Runs granite-4.0-350m's tool loop (call, result, answer) natively and in Chromium, against Transformers' replies.

    python -m tools.peers.tool_loop --model ibm-granite/granite-4.0-350m

It fails if the call or the answer is not Transformers' own, which tests/data/granite_350m.json holds.
"""

import argparse
import json
from pathlib import Path

import pyweb
from tools.common import runners

RECORDED = Path(__file__).parents[2] / "tests/data/granite_350m.json"


async def tool_loop(model: pyweb.Model, loop: dict, max_tokens: int) -> None:
    messages = [{"role": "user", "content": loop["question"]}]
    settings = {"tools": loop["tools"], "temperature": 0, "max_tokens": max_tokens}
    called = await model.generate(messages, **settings)
    calls = [{"name": call.name, "arguments": call.arguments} for call in called.tool_calls]
    print(f"{loop['question']}\ncalls: {calls}\nresult: {loop['result']}", flush=True)
    assert calls == [loop["call"]], called.text

    messages += called.message, {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": loop["result"]}
    answered = await model.generate(messages, **settings)
    print(f"answer: {answered.text}", flush=True)
    assert (answered.text, answered.finish_reason) == (loop["replies"][1]["text"], "stop")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.peers.tool_loop", description=__doc__.partition("\n")[0])
    runners.add_options(parser)
    options = parser.parse_args()
    runners.run(tool_loop, options, json.loads(RECORDED.read_bytes()), options.max_tokens)
