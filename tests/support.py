"""Where the fixtures are, and how results are compared with them."""

import json
import shutil
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
TINY = DATA / "tiny"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

LOGITS_TOLERANCE = 5e-3


def relative_error(found, expected):
    assert found.shape == expected.shape
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def transformers_logits(family):
    """Token ids, and the logits that Transformers gave for them."""
    expected = np.load(TINY / family / "expected.npz")
    return expected["token_ids"].tolist(), expected["logits"]


def altered(family, folder, file="config.json", **changes):
    """A copy of a tiny checkpoint with other settings in one of its files. None removes a setting."""
    shutil.copytree(TINY / family, folder)
    settings = json.loads((folder / file).read_text("utf-8")) | changes
    (folder / file).write_text(json.dumps({name: value for name, value in settings.items() if value is not None}))
    return folder


def rename_tensors(path, rename):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = {
        name if name == "__metadata__" else rename(name): entry
        for name, entry in json.loads(data[8 : 8 + length]).items()
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])
