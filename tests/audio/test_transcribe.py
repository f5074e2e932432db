import asyncio
import json

import numpy as np
import pytest
import soundfile

import pyweb
import pyweb.sync
from pyweb.engine.speech_runner import SpeechRunner
from pyweb.nn.ops.timestamps import PICKED
from tests.audio.support import CASES, END, FIRST_TIME, WHISPER, encoded
from tests.cli.in_process import error_of, result_of
from tests.cli.in_process import pyweb as command
from tests.support import DATA, TINY, altered
from tools.common.whisper import syllables

RATE = 16_000


@pytest.fixture(scope="module")
def model():
    with pyweb.sync.load(WHISPER, quant="f16", device="cpu") as model:
        yield model


@pytest.fixture
def decoded(monkeypatch):
    """The tokens of each window that is decoded, prompt included."""
    windows, decode = [], SpeechRunner.decode

    async def recording(runner, wanted, prompt, *rest, **more):
        picks = await decode(runner, wanted, prompt, *rest, **more)
        windows.extend([*prompt, *each["token"].tolist()] for each in picks)
        return picks

    monkeypatch.setattr(SpeechRunner, "decode", recording)
    return windows


def script(monkeypatch, *answers, logprob=-0.1):
    """Each answer is a window's text, with numbers for its timestamps in seconds. Returns the temperatures used."""
    remaining, temperatures = list(answers), []

    def tokens(part):
        return [ord(each) - 33 for each in part] if isinstance(part, str) else [FIRST_TIME + round(part * 50)]

    async def decode(runner, wanted, prompt, first_times, temperature):
        temperatures.append(temperature)
        answered = [[*(token for part in remaining.pop(0) for token in tokens(part)), END] for _ in wanted]
        return [np.array([(token, logprob) for token in each], PICKED) for each in answered]

    monkeypatch.setattr(SpeechRunner, "decode", decode)
    return temperatures


def spans(transcript):
    return [(round(each.start, 2), round(each.end, 2), each.text) for each in transcript.segments]


def test_tokens_language_and_task_are_transformers(model, decoded):
    for case in CASES:
        decoded.clear()
        settings = {name: case[name] for name in ("language", "translate", "prompt") if name in case}
        transcript = model.transcribe(syllables(2.7, case["seed"]), **settings)
        assert decoded[0] == case["tokens"]
        assert (transcript.language, transcript.duration) == (case.get("language", "de"), 2.7)
        time, token = case["tokens"][-len(case["margins"]) :][:2]
        assert (transcript.segments[0].start, transcript.segments[0].token_ids[0]) == ((time - FIRST_TIME) / 50, token)


def test_a_long_prompt_keeps_its_end_as_text_and_a_temperature_samples(model, decoded):
    sound = syllables(2.7, 1)
    assert model.transcribe(sound, temperature=1) != model.transcribe(sound) == model.transcribe(sound, prompt=" ")
    model.transcribe(sound, prompt="a" * 99 + "<|endoftext|>")
    assert model.tokenizer.decode(decoded[-1][:21]) == "<|startofprev|>aaaaaa<|endoftext|><|startoftranscript|>"


def test_whisper_base_hears_what_transformers_hears(decoded):
    expected = json.loads((DATA / "speech" / "meeting.json").read_text("utf-8"))
    with pyweb.sync.load("openai/whisper-base", quant="f16", device="cpu") as model:
        transcript = model.transcribe(
            soundfile.read(DATA / "speech" / "meeting.ogg")[0]
        )  # as Transformers was given it
    (found,) = decoded
    margins = [99, 99, 99, *expected["margins"]]
    for token, wanted, margin in zip(found, expected["tokens"], margins, strict=True):
        assert token == wanted or margin < 0.02
    assert transcript.language == "en"
    assert spans(transcript)[0] == (0, 3.12, "Good morning and welcome to the weekly planning meeting.")
    assert transcript.text == " ".join(segment.text for segment in transcript.segments)


def test_a_long_recording_gives_the_same_in_any_batches_and_takes_no_more_memory(model, monkeypatch):
    samples, reports, workspace = syllables(30), [], model._inner._engine.workspace
    model.transcribe(samples[: 12 * RATE])
    memory = workspace.allocated_bytes
    batched = model.transcribe(samples, progress=lambda *report: reports.append(report))
    assert workspace.allocated_bytes == memory
    assert reports == sorted(reports) and len(reports) > 3 and reports[-1] == ("transcribe", 30, 30)
    times = [time for segment in batched.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[0] < 1 and 27 < times[-1] <= 30
    monkeypatch.setattr(model._inner._transcriber.runner, "seats", 1)
    assert model.transcribe(samples) == batched


def test_text_that_breaks_off_goes_on_from_its_last_whole_segment(model, monkeypatch):
    script(monkeypatch, [0.1, "one", 1, 1, "tw"], [0, "two", 0.8, 0.8], [0.2, "three"])
    late = np.concatenate([np.zeros(7 * RATE), syllables(2.7)])
    assert spans(model.transcribe(late)) == [(6.8, 7.7, "one"), (7.7, 8.5, "two"), (8.7, 9.7, "three")]
    out_of_tokens = [FIRST_TIME, 5, FIRST_TIME + 9]
    assert model._inner._transcriber._tokens.spans(out_of_tokens) == ([(0, 9, [5])], 9)


def test_silence_gives_no_text(model, monkeypatch):
    script(monkeypatch, [0, "said", 1, 1.2, "Thanks", 2.5, 2.8, "Bye", 3])
    for nothing in np.zeros(0), np.zeros(99 * RATE), np.random.default_rng(0).normal(0, 0.05, 9 * RATE):
        assert model.transcribe(nothing) == pyweb.Transcript("", None, [], len(nothing) / RATE)
    assert model.transcribe(np.concatenate([syllables(1), np.zeros(RATE * 3 // 2)])).text == "said"


def test_whispers_own_doubt_drops_a_window_and_a_loop_is_sampled_again(tmp_path, monkeypatch):
    def heard(*answers, logprob, no_speech):
        folder = tmp_path / f"{len(answers)} {logprob} {no_speech}"
        settings = {"logprob_threshold": None, "compression_ratio_threshold": None, "no_speech_threshold": no_speech}
        temperatures = script(monkeypatch, *answers, logprob=logprob)
        with pyweb.sync.load(altered("whisper", folder, "generation_config.json", **settings), device="cpu") as model:
            return model.transcribe(syllables(2)).text, temperatures

    clear, loop = [0, "clear", 2], [0, "la" * 30, 2]
    assert heard(clear, logprob=-2, no_speech=0.0) == ("", [0])
    assert heard(clear, logprob=-0.5, no_speech=0.0) == heard(clear, logprob=-2, no_speech=0.6) == ("clear", [0])
    assert heard(loop, logprob=-0.1, no_speech=0.0) == ("", [0])
    assert heard(*[loop[:-1]] * 5, logprob=-0.1, no_speech=0.6)[0] == ""
    assert heard(loop, loop, clear, logprob=-0.5, no_speech=0.6) == ("clear", [0, 0.2, 0.4])
    assert heard(loop, *[clear] * 4, logprob=-2, no_speech=0.6)[0] == "la" * 30


async def test_recordings_take_turns_and_outlast_a_cancelled_one():
    async with await pyweb.load(WHISPER, quant="f16", device="cpu") as model:
        expected, begun = await model.transcribe(syllables(2)), asyncio.Event()
        long = asyncio.ensure_future(model.transcribe(encoded(syllables(120)), progress=lambda *_: begun.set()))
        await begun.wait()
        assert await model.transcribe(syllables(2)) == expected and not long.done()
        long.cancel()
        assert await model.transcribe(syllables(2)) == expected
        closed = asyncio.ensure_future(model.transcribe(syllables(120)))
        await asyncio.sleep(0)
    with pytest.raises(pyweb.Error, match="closed"):
        await closed


def test_refusals(model, tmp_path, decoded):
    assert model.transcribe(syllables(1), "JA-jp").language == "ja"
    with pytest.raises(pyweb.BadArgument, match="no language 'Klingon'; use one of de, en, ja"):
        model.transcribe(syllables(1), "Klingon")
    with pytest.raises(pyweb.Unsupported, match=r"speech model.*use transcribe"):
        model.generate("Why?")
    with pyweb.sync.load(TINY / "llama", device="cpu") as other, pytest.raises(pyweb.Unsupported, match="not a speech"):
        other.transcribe(syllables(1))
    folder = altered("whisper", tmp_path / "english", "generation_config.json", is_multilingual=False)
    with pyweb.sync.load(folder, device="cpu") as english:
        assert english.transcribe(syllables(2)).language == "en" and decoded[-1][1] >= FIRST_TIME
        with pytest.raises(pyweb.Unsupported, match="only English"):
            english.transcribe(syllables(1), translate=True)


def test_the_command(model, tmp_path):
    (file := tmp_path / "a.flac").write_bytes(encoded(syllables(2.7, 1), format="FLAC"))
    arguments = "transcribe", file, "--model", WHISPER, "--quant", "f16", "--device", "cpu"
    expected, found = model.transcribe(file, "ja", True), result_of(*arguments, "--language", "ja", "--translate")
    assert (found["text"], found["language"]) == (expected.text, "ja")
    assert [pyweb.Segment(**each) for each in found["segments"]] == expected.segments
    assert command(*arguments, "--format", "srt").stdout.startswith(b"1\n00:00:00,680 --> ")
    assert command(*arguments, "--format", "vtt").stdout.startswith(b"WEBVTT\n\n00:00:00.680 --> ")
    assert "\x18" in model.transcribe(file).text and "\\x18" in command(*arguments).stdout.decode()
    assert "no such file" in error_of("transcribe", tmp_path / "b.wav", "--model", tmp_path / "none")
    assert "speech model" in error_of("bench", "--model", WHISPER, "--device", "cpu")
