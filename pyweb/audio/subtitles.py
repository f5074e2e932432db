"""Writes a transcript as plain text, or as SubRip or WebVTT subtitles."""

import html
from collections.abc import Callable

from pyweb.results import Segment, Transcript


def as_srt(transcript: Transcript) -> str:
    def cue(number: int, segment: Segment) -> str:
        # SubRip has no escapes. A word joiner, which is invisible, keeps players from reading a tag or a timing.
        text = _line(segment).replace("<", "<\u2060").replace("{", "{\u2060").replace("-->", "--\u2060>")
        return f"{number}\n{_timing(segment, ',')}\n{text}\n\n"

    return "".join(cue(number, segment) for number, segment in enumerate(transcript.segments, 1))


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_timing(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in transcript.segments)
    return "WEBVTT\n\n" + "".join(cues)


WRITERS: dict[str, Callable[[Transcript], str]] = {"text": lambda each: f"{each.text}\n", "srt": as_srt, "vtt": as_vtt}


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _timing(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
