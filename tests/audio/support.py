import io
import json

import av
import numpy as np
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


def recorded(samples, format, codec, has_video=False, **options):
    """Samples at 48 kHz, as a phone or a browser records them."""
    file = io.BytesIO()
    with av.open(file, "w", format, options) as container:
        video = has_video and container.add_stream("mpeg4", width=16, height=16)
        sound = container.add_stream(codec, 48_000, layout="mono")
        if video:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + video.encode())
        frame = av.AudioFrame.from_ndarray(np.float32([samples]), "flt", "mono")
        frame.rate, frame.pts = 48_000, 0
        container.mux(sound.encode(frame) + sound.encode())
    return file.getvalue()
