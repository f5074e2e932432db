"""Times a long recording in pyweb and in Transformers, which needs torch, with random weights of Whisper's shape.

Both sides begin with the samples, and write the same number of tokens for each window. Transformers runs in f16, in
two ways: its own algorithm for long recordings, which takes a window at a time, and all windows in one batch.
"""

import argparse
import json
import statistics
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import pyweb.sync
from pyweb.audio.mel import HOP, log_mel
from tools.common.whisper import random_whisper, syllables

# Text tokens, width, layers, heads, and a window's states.
SHAPES = {"small": (50_354, 768, 12, 12, 1500), "toy": (300, 64, 1, 1, 100)}
_PROMPT = 3


def write(folder: Path, shape: str) -> Any:
    """A model that can write only the first timestamp and then text, so that every window runs to the limit."""
    text_tokens, width, layers, heads, states = SHAPES[shape]
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = random_whisper(folder, text_tokens, d_model=width, max_source_positions=states, **both).half()
    first_time = model.generation_config.no_timestamps_token_id + 1
    banned = [token for token in range(text_tokens, model.config.vocab_size) if token != first_time]
    model.generation_config.suppress_tokens = banned
    model.save_pretrained(folder)
    settings = json.loads((path := folder / "generation_config.json").read_text())
    path.write_text(json.dumps(settings | {"compression_ratio_threshold": 1e9}))  # Random text repeats itself.
    return model


def report(name: str, run: Callable[[], int], repeats: int) -> float:
    """Prints and returns the median seconds, after a run that compiles. `run` returns how many tokens it wrote."""
    tokens, seconds = run(), []
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    median = statistics.median(seconds)
    print(f"{name:<28}{median:8.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), {tokens:,} tokens", flush=True)
    return median


async def first_logits(model: pyweb.Model, spectrogram: np.ndarray, token: int) -> np.ndarray:
    runner = model._transcriber.runner
    runner.reserve(1)
    await runner.encode(0, spectrogram)
    return (await runner.logits(1, 0, token))[0]


async def profile(model: pyweb.Model) -> None:
    """Prints the GPU's time in each kernel, for one run of the encoder and one step of the largest batch."""
    runner, workspace = model._transcriber.runner, model._engine.workspace
    frames = 2 * runner._network.encoder.length
    seconds = min(timeit.repeat(partial(log_mel, syllables(frames / 100), frames, 80), number=1))
    print(f"  a window's spectrogram, on the host: {1000 * seconds:.2f} ms")
    largest = {name: each for (name, *_), each in sorted(runner._recorded.items(), key=lambda item: item[0][:2])}
    for name, recorded in {"encoder": [*runner._stage._recorded.values()][-1], **largest}.items():
        if name == "store":  # Its step has since been written over.
            await runner.encode(0, np.zeros((frames, 80), np.float32))
        elif name != "encoder":
            runner._write_steps(min(runner.seats, recorded.graph.rows), 50, 0)
        launches, totals = (await recorded).graph.launches, Counter[str]()
        for launch, seconds in zip(
            launches, await workspace.device.time(await workspace.dispatches(launches)), strict=True
        ):
            totals[launch.shader.name] += 1000 * seconds
        parts = ", ".join(f"{kernel} {ms:.2f}" for kernel, ms in totals.most_common())
        print(f"  {name} of {recorded.graph.rows} rows: {totals.total():.2f} ms; {parts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--tokens", type=int, default=100, help="for each window; 30 s of speech have about 100")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quants", nargs="+", default=["q8", "f16"])
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    device, samples = "cuda" if torch.cuda.is_available() else "cpu", syllables(options.seconds)
    frames = 2 * SHAPES[options.shape][-1]
    extract = partial(
        transformers.WhisperFeatureExtractor(chunk_length=frames // 100),
        sampling_rate=16_000,
        return_tensors="pt",
        device=device,
    )

    with tempfile.TemporaryDirectory() as folder:
        peer = write(Path(folder), options.shape).to(device)

        def generate(audio: Any, **how: Any) -> int:
            features = extract(audio, **how).input_features.to(device, torch.float16)
            settings = {"language": "en", "return_timestamps": True, "max_new_tokens": options.tokens}
            return peer.generate(features, **settings).cpu().numel()

        windows = np.split(samples, range(frames * HOP, len(samples), frames * HOP))
        print(f"Transformers {transformers.__version__} on {device}")
        in_turn = report("Transformers, in turn", partial(generate, samples, truncation=False, padding="longest"), 1)
        batched = report("Transformers, one batch", partial(generate, windows), options.repeats)
        start, spectrogram = peer.config.decoder_start_token_id, log_mel(windows[0], frames, 80)
        with torch.no_grad():
            given = torch.tensor(spectrogram.T[None]).to(device, torch.float16)
            expected = (
                peer(given, decoder_input_ids=torch.tensor([[start]], device=device)).logits[0, 0].float().cpu().numpy()
            )

        for quant in options.quants:
            with pyweb.sync.load(folder, quant=quant, device="gpu", context=_PROMPT + options.tokens) as model:

                def transcribe(model: pyweb.sync.Model = model) -> int:
                    return sum(1 + len(segment.token_ids) for segment in model.transcribe(samples, "en").segments)

                pyweb.sync._wait(model._inner._engine.tune)
                ours = report(f"pyweb, {quant}", transcribe, options.repeats)
                found = pyweb.sync._wait(partial(first_logits, model._inner, spectrogram, start))
                error = np.abs(found - expected).max() / np.abs(expected).max()
                print(f"  {in_turn / ours:.1f} and {batched / ours:.1f} times as fast; logits off by {error:.1e}")
                print(f"  {model.info}")
                if options.profile:
                    pyweb.sync._wait(partial(profile, model._inner))


if __name__ == "__main__":
    main()
