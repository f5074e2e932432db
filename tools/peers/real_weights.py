"""Compares real checkpoints with Transformers: the prompt's ids, and the logits by prefill and token by token.

    pip install torch transformers
    python -m tools.peers.real_weights [HUB_ID ...]

pyweb runs at f16 on the cpu device, which holds four bytes a parameter: 12.3 GB for SmolLM3-3B.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from multiprocessing import get_context

import numpy as np

import pyweb.sync
from tests.support import LOGITS_TOLERANCE, relative_error

MODELS = ["ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
MODELS += ["ibm-granite/granite-3.1-1b-a400m-instruct"]
BRIEF = {"role": "system", "content": "Think very briefly between <think> and </think>, and then answer."}
QUESTION = [BRIEF, {"role": "user", "content": "Why is the sky blue?"}]
ANSWER = "Air scatters sunlight, and short waves most: blue light at 450 nm about 5 times as much as red at 680 nm."
STEPPED = 8


def transformers_logits(hub_id: str) -> tuple[int, list[int], np.ndarray]:
    """The prompt's length, and the ids and logits of the prompt and the answer. Only a running layer is in f32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(hub_id), AutoModelForCausalLM.from_pretrained(hub_id, dtype="auto")
    stored = model.dtype
    for module in model.model.embed_tokens, model.model.norm, model.lm_head:
        module.float()
    for layer in model.model.layers:  # The hooks return None, since a result would replace the layer's input or output.
        layer.register_forward_pre_hook(lambda layer, *_: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to(stored) and None)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ids = prompt + tokenizer.encode(ANSWER, add_special_tokens=False)
    with torch.no_grad():
        return len(prompt), ids, model(torch.tensor([ids])).logits[0].numpy()


def compare(hub_id: str, reasons: bool) -> bool:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that its memory is free again for pyweb
        length, ids, expected = pool.submit(transformers_logits, hub_id).result()
    with pyweb.sync.load(hub_id, quant="f16", device="cpu", context=1024) as model:
        same_prompt = model._inner._requests.encode(QUESTION, {}).tokens == ids[:length]
        rows = len(ids) - length
        prefilled = model.logits(ids, last=rows)
        ends = range(length + 1, length + 1 + STEPPED)
        stepped = np.concatenate([model.logits(ids[:end], last=1) for end in ends])
        errors = relative_error(prefilled, expected[-rows:]), relative_error(stepped, expected[-rows:][:STEPPED])
        agreeing = int((prefilled.argmax(axis=1) == expected[-rows:].argmax(axis=1)).sum())
        print(
            f"{hub_id}: {'the same' if same_prompt else 'ANOTHER'} prompt of {length} tokens; relative error "
            f"{errors[0]:.1e} by prefill, {errors[1]:.1e} token by token; the same top token in {agreeing} of {rows}",
            flush=True,
        )
        if reasons:
            stream = model.stream([BRIEF, {"role": "user", "content": "2 + 3?"}], temperature=0, max_tokens=300)
            for kind, events in groupby(stream.events(), lambda event: event.kind):
                print(f"\n{kind}: ", end="")
                for event in events:
                    print(event.text, end="", flush=True)
            print(f"\nended by: {stream.reply.finish_reason}")
            if not (stream.reply.reasoning and stream.reply.text):
                return False
    return same_prompt and max(errors) < LOGITS_TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.peers.real_weights", description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="HUB_ID", default=MODELS)
    parser.add_argument("--reasoning", action="store_true", help="also show a reply, which must reason and then answer")
    arguments = parser.parse_args()
    results = [compare(hub_id, arguments.reasoning) for hub_id in arguments.models]
    raise SystemExit(not all(results))
