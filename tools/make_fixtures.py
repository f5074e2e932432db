"""Writes the tests' expected values with Transformers, so that the tests themselves need no torch.

    pip install torch transformers sentence-transformers peft trl pillow soundfile
    python tools/make_fixtures.py [NAME ...]

With no name it writes every fixture. A new family is one more entry in `fixtures/families.py`.
"""

import argparse
from functools import partial
from pathlib import Path

from fixtures.adapters import write_adapters
from fixtures.chats import write_chats
from fixtures.embedders import write_embedders, write_encoders
from fixtures.families import FAMILIES
from fixtures.real import write_greedy_replies, write_tool_loop
from fixtures.rerankers import write_rerankers
from fixtures.speech import write_real_transcript, write_tiny_whisper
from fixtures.templates import write_trl_hashes
from fixtures.tiny import write_tiny_checkpoint
from fixtures.tokenizer_files import write_tokenizer_ids
from fixtures.vision import VISION_FAMILIES, write_layouts, write_smolvlm_replies, write_vision_checkpoint

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"

WRITERS = {
    **{name: partial(write_tiny_checkpoint, family, DATA / "tiny" / name) for name, family in FAMILIES.items()},
    **{name: partial(write_vision_checkpoint, name, DATA / "vision" / name) for name in VISION_FAMILIES},
    "layouts": partial(write_layouts, DATA / "vision" / "layouts.json"),
    "smolvlm_256m": partial(write_smolvlm_replies, DATA / "vision" / "real"),
    "chats": partial(write_chats, DATA / "chats.json"),
    "trl": partial(write_trl_hashes, DATA / "trl.json"),
    "embedders": partial(write_embedders, DATA),
    "encoders": partial(write_encoders, DATA),
    "adapters": partial(write_adapters, DATA),
    "tokenizer_files": partial(write_tokenizer_ids, DATA / "tokenizer_files.json"),
    "rerankers": partial(write_rerankers, DATA),
    "whisper": partial(write_tiny_whisper, DATA / "tiny" / "whisper"),
    "whisper_base": partial(write_real_transcript, "openai/whisper-base", DATA / "speech" / "meeting.ogg"),
    "smollm2_135m": partial(write_greedy_replies, "HuggingFaceTB/SmolLM2-135M-Instruct", DATA / "smollm2_135m.json"),
    "granite_350m": partial(write_tool_loop, "ibm-granite/granite-4.0-350m", DATA / "granite_350m.json"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WRITERS))
    names = parser.parse_args().names or list(WRITERS)
    if unknown := [name for name in names if name not in WRITERS]:
        parser.error(f"no fixture is called {unknown[0]}; choose from {', '.join(WRITERS)}")
    for name in names:
        WRITERS[name]()
        print(f"wrote {name}")


if __name__ == "__main__":
    main()
