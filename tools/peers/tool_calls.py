"""Counts the right calls in 30 tool requests, with pyweb and with Transformers on the same prompts' ids.

    pip install torch transformers
    python -m tools.peers.tool_calls HUB_ID

Both decode greedily, pyweb at f16 and Transformers at f32. The right calls are model-labelled. A reply is right if it
is one call with exactly those arguments, in any letter case.
Transformers' reply is never constrained, and is read as Hermes-style calls.
"""

import argparse
import json
import re
from typing import Literal

import pyweb.sync

MAX_TOKENS = 64


def weather(city: str) -> None:
    """Tells the weather now in a city."""


def convert_currency(amount: float, source: Literal["USD", "EUR", "JPY"], target: Literal["USD", "EUR", "JPY"]) -> None:
    """Converts an amount of money from the source currency to the target currency."""


def set_timer(minutes: int) -> None:
    """Starts a timer."""


def switch_light(room: str, on: bool) -> None:
    """Turns a room's light on or off."""


def add_to_list(items: list[str]) -> None:
    """Adds items to the shopping list."""


def send_email(address: str, subject: str) -> None:
    """Sends an email."""


OUTSIDE, HOME = [weather, convert_currency, send_email], [set_timer, switch_light, add_to_list]
REQUESTS = [
    ("What is the weather in Oslo?", weather, "Oslo"),
    ("Is it raining in Lima right now?", weather, "Lima"),
    ("Do I need a coat in Helsinki today?", weather, "Helsinki"),
    ("Wie ist das Wetter in Zürich?", weather, "Zürich"),
    ("I left Rome and have just landed in Cairo. How hot is it here?", weather, "Cairo"),
    ("Convert 100 USD to EUR.", convert_currency, 100, "USD", "EUR"),
    ("How many yen is 25 euros?", convert_currency, 25, "EUR", "JPY"),
    ("What is $19.99 in euros?", convert_currency, 19.99, "USD", "EUR"),
    ("I have 5000 yen. What is that in dollars?", convert_currency, 5000, "JPY", "USD"),
    ("How many dollars do I get for two hundred euros?", convert_currency, 200, "EUR", "USD"),
    ("Email ana@example.org with the subject Lunch.", send_email, "ana@example.org", "Lunch"),
    ('Send "Budget 2027" as the subject to bo@example.org.', send_email, "bo@example.org", "Budget 2027"),
    ('Write to it@example.org, subject "Printer is broken".', send_email, "it@example.org", "Printer is broken"),
    ('Mail "Weather report" to cy@example.org', send_email, "cy@example.org", "Weather report"),
    ('Send "Hi" to di@example.org, not to ed@example.org.', send_email, "di@example.org", "Hi"),
    ("Set a timer for 10 minutes.", set_timer, 10),
    ("Remind me in five minutes.", set_timer, 5),
    ("Start a timer for half an hour.", set_timer, 30),
    ("The bread needs two hours. Time it.", set_timer, 120),
    ("Timer, 45 min", set_timer, 45),
    ("Turn on the kitchen light.", switch_light, "kitchen", True),
    ("Switch off the light in the bedroom.", switch_light, "bedroom", False),
    ("It is too dark in the garage.", switch_light, "garage", True),
    ("Kill the lights in the office.", switch_light, "office", False),
    ("I left the bathroom light on. Fix that.", switch_light, "bathroom", False),
    ("Add milk to my shopping list.", add_to_list, ["milk"]),
    ("Put eggs and flour on the list.", add_to_list, ["eggs", "flour"]),
    ("We need to buy rice, beans and salt.", add_to_list, ["rice", "beans", "salt"]),
    ("We are out of coffee. Note it for the shop.", add_to_list, ["coffee"]),
    ("Add apples to the list, but not pears.", add_to_list, ["apples"]),
]


def folded(value: object) -> object:
    return json.loads(json.dumps(value, ensure_ascii=False).lower())


def hermes_calls(text: str) -> list[list[object]]:
    try:
        calls = map(json.loads, re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL))
        return [[call["name"], call["arguments"]] for call in calls]
    except (ValueError, KeyError, TypeError):
        return []


def transformers_replies(hub_id: str, prompts: list[list[int]]) -> list[list[int]]:
    """Runs the prompts' shared start once, and then all the rest as a batch, with the padding between the two."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    end, longest = model.config.eos_token_id, max(map(len, prompts))
    shared = next(i for i, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    ids = torch.tensor([each[:shared] + [-1] * (longest - len(each)) + each[shared:] for each in prompts])
    cache = DynamicCache()
    with torch.no_grad():
        model.model(ids[:1, :shared], cache=cache, use_cache=True)
    cache.batch_repeat_interleave(len(prompts))
    settings = {"do_sample": False, "max_new_tokens": MAX_TOKENS, "pad_token_id": end, "cache": cache}
    output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **settings)
    return [[token for token in reply if token != end] for reply in output[:, longest:].tolist()]


def main(hub_id: str, choice: str) -> None:
    ours = theirs = same = 0
    with pyweb.sync.load(hub_id, quant="f16", device="cpu") as model:
        for tools in OUTSIDE, HOME:
            requests = [request for request in REQUESTS if request[1] in tools]
            questions, settings = (
                [each[0] for each in requests],
                {"tools": tools, "tool_choice": choice, "thinking": False},
            )
            replies = model.generate_many(questions, temperature=0, max_tokens=MAX_TOKENS, **settings)
            prompts = [model._inner._requests.encode(question, settings).tokens for question in questions]
            peers = transformers_replies(hub_id, prompts)
            for (question, function, *values), reply, peer in zip(requests, replies, peers, strict=True):
                right = folded([[function.__name__, dict(zip(function.__annotations__, values, strict=False))]])
                calls = [[call.name, call.arguments] for call in reply.tool_calls]
                ours += folded(calls) == right
                theirs += folded(hermes_calls(model.tokenizer.decode(peer))) == right
                same += reply.token_ids == peer
                print("right" if folded(calls) == right else "WRONG", question, calls or repr(reply.text), flush=True)
    print(f"right of {len(REQUESTS)}: pyweb {ours}, Transformers {theirs}; the same tokens in {same}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.peers.tool_calls", description=__doc__.partition("\n")[0])
    parser.add_argument("model", metavar="HUB_ID")
    parser.add_argument("--tool-choice", choices=["auto", "required"], default="auto")
    arguments = parser.parse_args()
    main(arguments.model, arguments.tool_choice)
