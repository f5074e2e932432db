"""Minutes

Turns the recording of a meeting into minutes. The recording never leaves this device.
"""

import asyncio
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import pyweb

LISTENER = "openai/whisper-base"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TASK = "List the decisions and the tasks of this meeting, as short bullet points."
PART = 4000  # characters: about five minutes of speech, which a small model can keep in mind


@pyweb.expose
async def minutes(recording: Annotated[pyweb.File, "audio"]):
    """Choose a recording, or make one."""
    heard = await (await pyweb.shared(LISTENER)).transcribe(recording, progress=pyweb.progress)
    if not heard.text:
        raise ValueError("nothing is said in this recording")
    prompts = [f"{part}\n\n{TASK}" for part in textwrap.wrap(heard.text, PART)]
    notes = await (await pyweb.shared(WRITER)).generate_many(prompts, pyweb.progress, temperature=0, max_tokens=300)
    lines = (f"[{each.start // 60:02.0f}:{each.start % 60 // 1:02.0f}] {each.text}\n" for each in heard.segments)
    return pyweb.Markdown("\n\n".join(note.text for note in notes)), pyweb.File("transcript.txt", "".join(lines))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(asyncio.run(minutes(pyweb.File(path.name, path.read_bytes())))[0])
