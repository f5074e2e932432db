"""Reading, cutting and writing, with no model."""

import asyncio
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

import pyweb
from pyweb.audio.mel import log_mel
from pyweb.audio.source import Recording
from pyweb.audio.subtitles import as_srt, as_vtt
from pyweb.audio.windows import cut_windows, has_sound
from tests.audio.support import WHISPER, encoded, recorded
from tests.support import DATA
from tests.text.properties import EFFORT
from tools.common.whisper import syllables

RATE = 16_000


async def read(audio):
    return np.concatenate([np.zeros(0, np.float32), *[block async for block in Recording(audio).blocks()]])


def tone(hertz, rate, seconds=1.0):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def test_the_spectrogram_is_transformers():
    np.testing.assert_allclose(
        log_mel(syllables(0.9), 100, 128), np.load(WHISPER / "heard.npz")["spectrogram_128"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("format", "subtype", "rate"),
    [
        ("WAV", "PCM_U8", 8000),
        ("WAVEX", "PCM_24", 96_000),
        ("FLAC", None, 44_100),
        ("MP3", None, 44_100),
        ("OGG", "VORBIS", 22_050),
        ("OGG", "OPUS", 48_000),
    ],
)
async def test_every_format_comes_out_mono_at_16_khz(format, subtype, rate):
    seconds = 11  # more than one block
    too_high = tone(10_000, rate, seconds) * (rate > 20_000)  # It must not fold back into what is heard.
    stereo = np.stack([tone(440, rate, seconds) + too_high, tone(1000, rate, seconds)], axis=1)
    found, expected = (
        await read(encoded(stereo, rate, format, subtype)),
        tone(440, RATE, seconds) + tone(1000, RATE, seconds),
    )
    assert len(found) == len(expected)
    assert np.abs(found - expected / 2)[800:-800].max() < 0.06


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("ipod", "aac", {}),
        ("ipod", "alac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),  # Safari's recorder
        ("webm", "libopus", {"live": "1"}),  # Chromium's, with no length
        ("mov", "aac", {"has_video": True}),
    ],
)
async def test_what_phones_and_browsers_record(format, codec, options):
    found = await read(recorded(tone(440, 48_000), format, codec, **options))
    assert len(found) / RATE == pytest.approx(1, abs=0.05)  # AAC pads both ends.
    assert np.abs(np.fft.rfft(found, RATE)).argmax() == 440 and found.std() == pytest.approx(0.4 / 2**0.5, rel=0.05)


async def test_every_kind_of_source_and_a_wav_from_a_pipe(tmp_path):
    samples = syllables(0.5)
    data = encoded(samples, subtype="FLOAT")
    (path := tmp_path / "雨.mp3").write_bytes(data)
    at = data.index(b"data") + 4
    unsized = data[:4] + b"\xff" * 4 + data[8:at] + b"\xff" * 4 + data[at + 4 :]
    for audio in data, bytearray(data), path, str(path), pyweb.File("a", data), samples, samples.astype("f8"), unsized:
        np.testing.assert_array_equal(await read(audio), samples)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (pyweb.File("memo.m4a", b"\0\0\0\x20ftypM4A " + bytes(99)), r"memo.m4a is MP4 \(M4A.*damaged.*ffmpeg"),
        (encoded(np.zeros(9), format="AIFF"), "is AIFF, which pyweb does not decode.*ffmpeg"),
        (recorded(np.zeros(9600), "ipod", "aac").replace(b"stco", b"free"), "most of it does not decode"),
        (b"\0\0\0\x08ftyp" + b"\0\0\0\x08free" * 1_000_000, "is MP4.*over 1,000,000 boxes"),
        ("a\0.wav", "no such file"),
        (b"fLaC" + bytes(99), "is FLAC, but it is damaged"),
        (encoded(np.zeros(9), rate=1), "rate of 1 Hz"),
        (b"Dear Sir," * 99, "no audio format"),
        (b"", "is empty"),
        ("missing.wav", "missing.wav.*no such file"),
        (DATA, "no plain file"),
        (np.zeros((9, 2), np.float32), "one channel"),
        (np.zeros(9, np.int16), "int16"),
        (np.float32([0, 30_000]), "scale it"),
        (np.float32([0, np.nan]), "NaN"),
        ([0.0], "must be bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_the_cause(audio, message):
    with pytest.raises(pyweb.Error, match=message):
        await read(audio)


async def test_files_that_were_streamed_joined_or_cut_short_lose_nothing(caplog):
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.2, RATE), np.zeros(2 * RATE), syllables(2)])
    wav, flac, mp3, ogg = (encoded(samples, format=format) for format in ("WAV", "FLAC", "MP3", "OGG"))
    for data, seconds in [
        (wav[:40] + bytes(4) + wav[44:], 5),
        (wav[: len(wav) // 2 + 1], 2.5),
        (flac[:22] + bytes(4) + flac[26:], 5),
        (mp3[mp3.index(b"\xff\xf3", 4) :], 5),
        (mp3 + encoded(np.stack([samples] * 2, axis=1), 32_000, "MP3"), 7.5),
        (ogg + encoded(samples, format="OGG"), 10),
    ]:
        assert len(await read(data)) / RATE == pytest.approx(seconds, abs=0.3)
    caplog.clear()
    assert len(await read(flac[:-99])) > 4 * RATE and "damaged packet" in caplog.text


@pytest.mark.parametrize(
    ("options", "box", "fields"),
    [({}, b"stsz", (0, 1)), ({"movflags": "frag_keyframe+empty_moov"}, b"trun", (0,))],
    ids=["whole", "fragmented"],
)
async def test_an_mp4_that_claims_too_many_packets_is_refused_before_ffmpeg_opens_it(options, box, fields):
    data = recorded(tone(440, 48_000), "mp4", "aac", **options)
    at, claim = data.index(box) + 4, np.array([*fields, 2_000_000], ">u4").tobytes()
    with pytest.raises(pyweb.BadArgument, match=r"MP4.*claims 2,000,0\d\d packets.*ffmpeg"):
        await read(data[:at] + claim + data[at + len(claim) :])


async def test_a_mov_of_pcm_that_was_cut_short_is_read_though_its_index_lists_every_sample():
    data = recorded(tone(440, 48_000, 30), "mov", "pcm_s16le")
    start, index = data.index(b"mdat") + 4, data[data.rindex(b"moov") - 4 :]
    # The index takes the place of the first samples, so it comes first and its offsets still hold.
    cut = data[: start - 8] + index + b"\0\0\0\0mdat" + data[start + len(index) : len(data) // 10]
    assert 2.9 * RATE < len(await read(cut)) < 3.1 * RATE
    # FFmpeg does take an entry for each sample of a video, or where samples last longer.
    at = cut.index(b"stts") + 16
    for forged in cut.replace(b"soun", b"vide"), cut[:at] + (2).to_bytes(4) + cut[at + 4 :]:
        with pytest.raises(pyweb.BadArgument, match="claims 1,440,000 packets"):
            await read(forged)


async def test_a_playlist_opens_no_other_file(tmp_path):
    (tmp_path / "private.wav").write_bytes(encoded(syllables(1)))
    (playlist := tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(pyweb.BadArgument, match="no audio format"):
        await read(playlist)


async def test_without_the_extra_only_files_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(await read(syllables(1))) == RATE
    with pytest.raises(pyweb.Unsupported, match=r"pyweb\[audio\]"):
        await read(encoded(syllables(1)))


async def test_a_damaged_file_gives_samples_or_an_error():
    random = np.random.default_rng(0)
    files = [encoded(syllables(0.3), format=format) for format in ("WAV", "FLAC", "MP3", "OGG")]
    files += [recorded(syllables(0.3), *kind) for kind in (("ipod", "aac"), ("webm", "libopus"))]
    for whole in (np.frombuffer(file, np.uint8) for file in files):
        for _ in range(25 * EFFORT):
            data = whole[: random.integers(1, 4 * len(whole))].copy()
            places = random.integers(min(len(data), random.choice([80, 700])), size=2)
            data[places * random.choice([1, 1, -1])] = random.integers(256, size=2)  # An MP4's index is at its end.
            outcome = (await asyncio.gather(read(data.tobytes()), return_exceptions=True))[0]
            assert isinstance(outcome, pyweb.Error) or np.isfinite(outcome).all(), outcome


async def test_windows_end_in_pauses_and_lose_only_silence():
    random, parts = np.random.default_rng(0), []
    for index in range(60):
        parts += [
            0.1 + random.random(random.integers(RATE // 2, RATE)),
            np.zeros(5 * RATE if index % 9 == 0 else RATE // 2),
        ]
    samples = np.concatenate(parts).astype(np.float32)
    kept = np.zeros_like(samples)
    async for window in cut_windows(Recording(samples).blocks(), 8 * RATE):
        assert len(window.samples) <= 8 * RATE
        assert not samples[window.stop - 800 : window.stop + 800].any()
        assert window.samples[:RATE].any() or not window.samples.any()
        kept[window.first : window.stop] += window.samples
    np.testing.assert_array_equal(kept, samples)


async def test_a_long_file_is_never_in_memory(tmp_path):
    minute = np.tile(syllables(3), 20)
    with soundfile.SoundFile(tmp_path / "long.wav", "w", RATE, 1) as file:
        for _ in range(4):
            file.write(minute)
    tracemalloc.start()
    total = sum([len(each.samples) async for each in cut_windows(Recording(file.name).blocks(), 30 * RATE)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 4 * len(minute) and peak < 3 * minute.nbytes


def test_silence_hiss_hum_and_rumble_have_no_sound_but_faint_or_noisy_speech_has():
    speech, _ = soundfile.read(DATA / "speech" / "meeting.ogg", dtype="float32")
    hiss = np.random.default_rng(0).standard_normal(30 * RATE)
    for nothing in np.zeros(RATE), np.full(RATE, 0.5), hiss / 9, tone(50, RATE, 30), hiss.cumsum() / 9e3, np.zeros(0):
        assert not has_sound(nothing)
    assert has_sound(speech / 100)
    assert all(map(has_sound, np.array_split(speech + hiss[: len(speech)] * speech.std(), 5)))  # each like a segment


def test_subtitles_keep_text_as_text():
    segments = [pyweb.Segment(0.5, 59.9996, "a <b> &\n\nc --> d"), pyweb.Segment(3725.25, 3726, "{\\an8}雨")]
    transcript = pyweb.Transcript("", "en", segments, 4000)
    assert as_vtt(transcript) == (
        "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na &lt;b&gt; &amp; c --&gt; d\n\n"
        "01:02:05.250 --> 01:02:06.000\n{\\an8}雨\n\n"
    )
    assert as_srt(transcript).replace("\u2060", "|") == (
        "1\n00:00:00,500 --> 00:01:00,000\na <|b> & c --|> d\n\n2\n01:02:05,250 --> 01:02:06,000\n{|\\an8}雨\n\n"
    )
