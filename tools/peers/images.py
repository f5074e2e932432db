"""Times the first token on one photo, with SmolVLM-256M's shape and random weights, in pyweb and in Transformers.

    python -m tools.peers.images [--photo 4032 3024] [--runs 7]

Both begin with a JPEG file's bytes, so decoding, resizing and the chat template are timed too. Each run has another
photo, so that no cache helps. It needs torch with CUDA; `--tiny` tries the tool out on a CPU.
"""

import argparse
import asyncio
import io
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import pyweb
from pyweb.vision.images import Image as PromptedImage
from tools.common.pictures import encoded, landscape
from tools.common.synthetic import tokenizer_json

QUESTION = "What is in this photo?"
WARM_UP_RUNS = 3
_TEXT = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
_TEXT |= {"model_type": "llama", "num_key_value_heads": 3, "max_position_embeddings": 8192, "pad_token_id": None}
_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_TINY = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 3}
_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n{% endfor %}assistant:"
)

Timings = dict[str, list[float]]


def write_model(folder: Path, tiny: bool) -> None:
    (folder / "tokenizer.json").write_text(tokenizer_json((1024 if tiny else 49_280) - len(_TOKENS)), encoding="utf-8")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"additional_special_tokens": _TOKENS})
    tile, changes = (64, _TINY) if tiny else (512, {})
    config = transformers.Idefics3Config(
        text_config=_TEXT | changes | {"vocab_size": len(tokenizer)},
        vision_config=_VISION | changes | {"image_size": tile, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=4,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).half().save_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}
    files = {
        "preprocessor_config.json": sizes | {"image_processor_type": "Idefics3ImageProcessor"},
        "processor_config.json": {"image_seq_len": (tile // 64) ** 2, "processor_class": "Idefics3Processor"},
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings), encoding="utf-8")


def photo(width: int, height: int, seed: int) -> bytes:
    """A drawing with a sensor's noise, so that its file is as large, and as slow to decode, as a camera's."""
    noise = np.random.default_rng(seed).integers(-8, 9, (height, width, 1), np.int16)
    return encoded((np.asarray(landscape(width, height)) + noise).clip(0, 255).astype(np.uint8), "JPEG", quality=85)


def chat(image: object) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]


def time_transformers(folder: Path, photos: list[bytes], device: str) -> tuple[str, Timings, np.ndarray]:
    """Also returns the name of the image processor that it chose, and the log-probabilities for the last photo."""
    processor, dtype = transformers.AutoProcessor.from_pretrained(folder), torch.half if device == "cuda" else None
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype or torch.float32).to(device)
    timings: Timings = defaultdict(list)
    for data in photos:
        started = time.perf_counter()
        text = processor.apply_chat_template(chat(None), add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(data))], return_tensors="pt")
        timings["processor"].append(time.perf_counter() - started)
        with torch.inference_mode():  # One forward pass, which costs less than `generate`.
            logits = model(**inputs.to(device, model.dtype), logits_to_keep=1).logits[0, -1]
        int(logits.argmax())
        timings["first token"].append(time.perf_counter() - started)
    return type(processor.image_processor).__name__, timings, logits.float().log_softmax(-1).cpu().numpy()


async def time_pyweb(folder: Path, photos: list[bytes], quant: str, device: str) -> tuple[Timings, pyweb.Reply]:
    timings: Timings = defaultdict(list)

    def timed(name: str, step: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = await step(*arguments)
            timings[name].append(time.perf_counter() - started)
            return result

        return run

    async with await pyweb.load(folder, quant=quant, device=device) as model:
        vision, decode = model._engine.vision, PromptedImage.pixels
        PromptedImage.pixels = timed("decoding", decode)
        vision.encode, vision._run = timed("decoding, resizing and tower", vision.encode), timed("tower", vision._run)
        for index, data in enumerate(photos):
            while index == 1 and (warm_up := model._engine.warm_up) and not warm_up.finished:
                await asyncio.sleep(0.1)  # The GPU is timed, and programs are compiled, while the model is idle.
            started = time.perf_counter()
            reply = await model.generate(chat(data), temperature=0, max_tokens=1, logprobs=10)
            timings["first token"].append(time.perf_counter() - started)
        PromptedImage.pixels = decode
    return timings, reply


def report(runner: str, timings: Timings) -> None:
    whole = [1000 * seconds for seconds in timings.pop("first token")[WARM_UP_RUNS:]]
    parts = (f"{name} {1000 * statistics.median(seconds[WARM_UP_RUNS:]):.0f}" for name, seconds in timings.items())
    print(f"{runner}: {statistics.median(whole):.0f} ms ({min(whole):.0f} to {max(whole):.0f}); {', '.join(parts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photo", type=int, nargs=2, default=[4032, 3024], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    photos = [photo(*options.photo, seed) for seed in range(WARM_UP_RUNS + options.runs)]
    print(f"JPEG files of {options.photo[0]} x {options.photo[1]} pixels and {len(photos[0]) / 1e6:.1f} MB; medians")
    with tempfile.TemporaryDirectory() as temporary:
        write_model(folder := Path(temporary), options.tiny)
        processor, timings, expected = time_transformers(folder, photos, "cpu" if options.tiny else "cuda")
        report(f"Transformers {transformers.__version__} with {processor}", timings)
        for quant in "f16", "q8":
            timings, reply = asyncio.run(time_pyweb(folder, photos, quant, "cpu" if options.tiny else "gpu"))
            error = max(abs(each.logprob - expected[each.token_id]) for each in reply.logprobs[0].top)
            if not error < 0.1:
                raise SystemExit(f"pyweb's log-probabilities in {quant} differ from Transformers' by {error}")
            report(f"pyweb {quant}, {reply.usage.prompt_tokens} tokens, log-probabilities within {error:.3f}", timings)


if __name__ == "__main__":
    main()
