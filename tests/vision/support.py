"""The tiny checkpoints that see, and their chats."""

import json

import numpy as np

from tests.support import DATA, LOGITS_TOLERANCE, relative_error
from tools.common.pictures import encoded, texture

VISION = DATA / "vision"
FAMILIES = ["idefics3", "smolvlm", "qwen3_5_vision"]
TOWERS = FAMILIES[1:]
"""One for each kind of tower, where compiling is what takes the time."""


def expected_of(family):
    return np.load(VISION / family / "expected.npz")


def chat_of(family, name, form=encoded):
    """A chat that Transformers has answered. `form` turns each image's array into what a caller would give."""

    def drawn(part):
        return {"type": "image", "image": form(texture(*part["texture"]))} if "texture" in part else part

    return json.loads(str(expected_of(family)["chats"]), object_hook=drawn)[name]


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


# It is source text, so that a tab can run it too.
OBSERVE = """
import numpy as np

async def observe(model, chat):
    "The prompt, the logits of its last tokens, and the greedy reply with its likeliest alternatives."
    sequence = model.stream(chat)._sequence
    sequence.logits = np.empty((24, model._engine.vocabulary), np.float32)
    async for _ in model._engine.generate(sequence):
        pass
    reply = await model.generate(chat, temperature=0, max_tokens=8, logprobs=10)
    tops = [[(each.token_id, each.logprob) for each in step.top] for step in reply.logprobs]
    return sequence.tokens, sequence.logits.tolist(), tops
"""
exec(OBSERVE, namespace := {})
observe = namespace["observe"]


def check_observed(family, name, prompt, logits, tops):
    expected = expected_of(family)
    assert prompt == expected[f"{name} prompt"].tolist()
    assert relative_error(np.array(logits), expected[f"{name} logits"]) < LOGITS_TOLERANCE
    # The reply's steps show that decoding goes on from the right positions.
    steps, tops = expected[f"{name} reply logits"], np.array(tops)
    ids, logprobs = tops[..., 0].astype(int), steps - np.logaddexp.reduce(steps, axis=1, keepdims=True)
    assert ids[:, 0].tolist() == steps.argmax(axis=1).tolist()
    assert np.abs(tops[..., 1] - np.take_along_axis(logprobs, ids, 1)).max() < LOGITS_TOLERANCE * np.abs(steps).max()
