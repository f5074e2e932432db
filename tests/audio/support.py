import io
import json

import soundfile

from tests.support import TINY

WHISPER = TINY / "whisper"
"""Its windows are three seconds long."""
CASES = json.loads((WHISPER / "greedy.json").read_text("utf-8"))
END, FIRST_TIME = 256, 267


def encoded(samples, rate=16_000, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()
