"""Counts the tokens that are prefilled for two chats that take turns, and for the same chats one after the other."""

import argparse

import pyweb.sync

_TURNS = 8
_TOPICS = ["growing tomatoes", "learning the violin"]
_QUESTIONS = [
    "How do I start {}?",
    "What do I need for {}?",
    "How much does {} cost?",
    "How much time does {} take?",
    "What goes wrong in {}?",
    "Is there a book on {}?",
    "Can children try {}?",
    "Sum up your advice on {}.",
]


def prefilled(order: list[str], options: argparse.Namespace) -> int:
    """Takes the next turn of each topic's chat in `order`, on a model that has just been loaded."""
    chats: dict[str, list[dict[str, str]]] = {topic: [] for topic in order}
    total = 0
    with pyweb.sync.load(options.model, device=options.device) as model:
        for topic in order:
            chat = chats[topic]
            chat.append({"role": "user", "content": _QUESTIONS[len(chat) // 2].format(topic)})
            reply = model.generate(chat, temperature=0, max_tokens=options.max_tokens)
            chat.append({"role": "assistant", "content": reply.text})
            total += reply.usage.prompt_tokens - reply.usage.cached_tokens
    return total


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.chats", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="cpu")
    parser.add_argument("--max-tokens", type=int, default=32)
    options = parser.parse_args()
    apart = prefilled(sorted(_TOPICS * _TURNS), options)
    print(f"one after the other: {apart:,} tokens", flush=True)
    alternating = prefilled(_TOPICS * _TURNS, options)
    print(f"alternating: {alternating:,} tokens, {alternating / apart:.2f} times")


if __name__ == "__main__":
    main()
