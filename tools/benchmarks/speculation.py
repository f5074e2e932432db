"""Times a real model's replies with speculative decoding on and off, and checks that their tokens are the same."""

import argparse

import pyweb
from tools.common import runners

_ORDERS = """def total_price(orders, tax_rate):
    total = 0
    for order in orders:
        if order["status"] == "cancelled":
            continue
        for item in order["items"]:
            total += item["price"] * item["quantity"]
        if order["express"]:
            total += order["shipping"]
    return round(total * (1 + tax_rate), 2)"""
_STACK = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def size(self):
        return len(self.items)"""
_LETTER = (
    "Dear Mr. Harris, thank you for you're letter of last week. We have recieved the samples and our team are very "
    "happy with there quality. We would like to order two hundred more, but we need them before the end of the month, "
    "becuase our new shop opens in June. Please let me know wether this is possible and how much the delivery "
    "will cost."
)
_ESSAY = (
    "Last summer me and my brother traveled to the mountains. We stayed in a small cabin wich had no electricity. "
    "Every morning we walks to the lake to catch fish, and in the evening we cooked them over a fire. It was "
    "definately the best holiday I have ever had, and I hope we can go their again next year."
)
_POLICY = (
    "Orders are shipped within two working days. Customers may return any unused item within thirty days of delivery "
    "for a full refund, provided that it is in its original packaging and comes with the receipt. Refunds are paid to "
    "the original means of payment within ten working days. Items that arrive damaged must be reported within "
    "forty-eight hours, with a photograph, and will be replaced free of charge."
)
_ARTICLE = (
    "The lighthouse at Skerry Point was built in 1871, after three ships were lost in one winter. Its keepers lived on "
    "the rock for six weeks at a time. The lighthouse was closed in 1964 because the shipping lanes had moved further "
    "north and the cost of repairing the storm damage to its tower was more than the harbour board could pay. It is "
    "now a museum, and is open from April to October."
)
TASKS = {
    "code": [
        f"Rename the variable `total` to `amount` in this function, and give me the whole function.\n\n{_ORDERS}",
        f"Add type hints to this class.\n\n```python\n{_STACK}\n```",
    ],
    "correct": [
        f"Correct the spelling and grammar of this letter.\n\n{_LETTER}",
        f"Fix the mistakes in my text and change nothing else:\n\n{_ESSAY}",
    ],
    "quote": [
        f"{_POLICY}\n\nWhat does the policy say about returning an item? Quote it word for word.",
        f"{_ARTICLE}\n\nWhy was the lighthouse closed? Answer by quoting the text.",
    ],
    "chat": [
        "I have a free weekend and no plans. What could I do?",
        "Why do we dream?",
        "Tell me a story about a fox who is afraid of the dark.",
    ],
}
SAMPLINGS = {"greedy": {"temperature": 0}, "sampled": {"seed": 1}}
"""Sampled replies have the model's default settings."""


async def compare(model: pyweb.Model, tasks: dict, samplings: dict, max_tokens: int, runs: int) -> None:
    """The first run of each task records its programs and is not counted."""

    async def replies(prompts: list[str], **settings: object) -> list[pyweb.Reply]:
        model._engine.scheduler.blocks.clear()  # so that the KV cache does not grow
        return [await model.generate(prompt, max_tokens=max_tokens, **settings) for prompt in prompts]

    def speed(timed: list[pyweb.Reply]) -> float:
        tokens = sum(max(each.usage.completion_tokens - 1, 0) for each in timed)
        return tokens / sum(each.usage.decode_seconds for each in timed)

    await model._engine.tune()
    for kind, sampling in samplings.items():
        for name, prompts in tasks.items():
            off, on = [], []
            for _ in range(1 + runs):
                off += await replies(prompts, speculate=False, **sampling)
                on += await replies(prompts, speculate=True, **sampling)
            differences = {
                next((i for i, (a, b) in enumerate(zip(x, y, strict=False)) if a != b), min(len(x), len(y)))
                for x, y in ((plain.token_ids, fast.token_ids) for plain, fast in zip(off, on, strict=True))
                if x != y
            }
            count = len(prompts)
            off, on, last = off[count:], on[count:], [each.usage for each in on[-count:]]
            print(
                f"{name:<8}{kind:<8}off {speed(off):>6,.0f} tokens/s, on {speed(on):>6,.0f}: "
                f"{speed(on) / speed(off):.2f}; {sum(each.completion_tokens for each in last)} tokens, "
                f"{sum(each.drafted_tokens for each in last)} drafted, "
                f"{sum(each.accepted_tokens for each in last)} accepted;",
                f"the replies DIFFER, from tokens {sorted(differences)}" if differences else "the same tokens",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.speculation", description=__doc__)
    runners.add_options(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    tasks = {name: TASKS[name] for name in options.tasks}
    samplings = {name: SAMPLINGS[name] for name in options.samplings}
    runners.run(compare, options, tasks, samplings, options.max_tokens, options.runs)


if __name__ == "__main__":
    main()
