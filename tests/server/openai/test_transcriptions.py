import asyncio

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyweb.sync
from pyweb.audio.subtitles import WRITERS
from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.server.openai.errors import ApiError
from pyweb.server.openai.routes import create_api
from pyweb.server.openai.runner import Runner
from pyweb.server.openai.transcriptions import read_form
from tests.audio.support import WHISPER, encoded
from tests.browser.harness import finish
from tests.server.openai.support import Api, asking
from tests.support import TINY
from tests.text.properties import examples
from tools.common.whisper import syllables

SOUND = encoded(syllables(2.7, 1), format="FLAC")


@pytest.fixture(scope="module")
def api():
    packs = [finish(open_pack(source, "f16")) for source in (WHISPER, TINY / "llama")]
    with Runner() as runner:
        for pack in packs:
            runner.load(pack, "cpu", None, "dense")
        with hosted(create_app(packs, api=create_api(runner))) as url:
            yield Api(url, runner)


def test_openais_client_gets_the_librarys_transcript_in_every_format(api, monkeypatch):
    audio, given = (
        openai.OpenAI(base_url=str(api.http.base_url), api_key="none").audio,
        {"model": "whisper", "file": SOUND},
    )
    with pyweb.sync.load(WHISPER, quant="f16", device="cpu") as model:
        expected = model.transcribe(SOUND, "ja", prompt="Anna", temperature=0.2)
    asked, transcribe = [], pyweb.Model.transcribe
    monkeypatch.setattr(
        pyweb.Model, "transcribe", lambda *given, **more: asked.append(given[2:]) or transcribe(*given, **more)
    )
    form = {"model": "whisper", "timestamp_granularities": "segment"}
    assert api.http.post("audio/translations", data=form, files={"file": SOUND}).json()["text"]
    given |= {"language": "ja", "temperature": 0.2, "prompt": "Anna", "stream": False}
    given |= {"chunking_strategy": {"type": "server_vad"}}
    for name, write in WRITERS.items():
        assert audio.transcriptions.create(**given, response_format=name) == write(expected)
    found = audio.transcriptions.create(**given, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (found.text, found.language, found.duration) == (expected.text, "ja", 2.7)
    assert [pyweb.Segment(each.start, each.end, each.text, each.tokens) for each in found.segments] == expected.segments
    assert asked == [(None, True), *[("ja", False)] * 4]


def test_refusals(api, monkeypatch):
    def refusal(**request):
        error = api.http.post("audio/transcriptions", **request).json()["error"]
        return error["param"], error["code"]

    for changes, file, expected in [
        ({"model": "llama"}, SOUND, ("model", "invalid_value")),
        ({"language": "xx"}, SOUND, ("language", "invalid_value")),
        ({"response_format": "pdf"}, SOUND, ("response_format", "invalid_value")),
        ({"prompt": "a" * 100_001}, SOUND, ("prompt", "invalid_value")),
        ({"temperature": "1.5"}, SOUND, ("temperature", "invalid_value")),
        ({"temperature": "warm"}, SOUND, ("temperature", "invalid_value")),
        ({"timestamp_granularities[]": "word"}, SOUND, ("timestamp_granularities", "unsupported_parameter")),
        ({"speed": "2"}, SOUND, ("speed", "unknown_parameter")),
        ({}, b"#!AMR" + bytes(99), ("file", "unsupported_value")),
        ({}, b"", ("file", "invalid_value")),
    ]:
        assert refusal(data={"model": "whisper"} | changes, files={"file": file}) == expected
    path = {"model": (None, "whisper"), "file": (None, str(WHISPER / "config.json"))}
    assert refusal(files=path) == ("file", "missing_required_parameter")
    assert refusal(json={"model": "whisper"}) == (None, "invalid_form")
    assert refusal(content=b"junk", headers={"Content-Type": "multipart/form-data; boundary=b"}) == (
        None,
        "invalid_form",
    )
    assert "/v1/audio/transcriptions" in api.http.post("chat/completions", json=asking(model="whisper")).text
    monkeypatch.setattr("pyweb.server.openai.routes.MAX_AUDIO_BYTES", len(SOUND))
    assert refusal(data={"model": "whisper"}, files={"file": SOUND}) == (None, "request_too_large")


FORM = {"Content-Type": "multipart/form-data; boundary=boundary-of-the-form"}
PIECES = [b"", b"\r\n", b"--", b'"', b";", b"[]", b"\xff", b"\0", b"; filename=a", b"nan", b"1e999", b"a" * 9000]


@examples(150)
@given(
    st.binary(max_size=30),
    st.lists(st.tuples(st.integers(0, 330), st.integers(0, 3), st.sampled_from(PIECES)), max_size=2),
)
def test_an_upload_reads_back_and_a_damaged_form_is_a_400(content, changes):
    sent = httpx.Request(
        "POST", "http://a", data={"model": "é", "temperature": "0.5"}, files={"file": content}, headers=FORM
    )
    body = sent.read()
    for at, length, piece in changes:
        body = body[:at] + piece + body[at + length :]

    async def stream():
        for start in range(0, len(body), 50):
            yield body[start : start + 50]

    try:
        parameters, file = asyncio.run(read_form(sent, stream()))
    except ApiError as error:
        assert changes and error.status == 400
    else:
        assert changes or (parameters.model, parameters.temperature, file) == ("é", 0.5, content)
