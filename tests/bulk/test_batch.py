"""`pyweb batch`: its records, its input as people save it, and stopping it at any point."""

import asyncio
import errno
import json
import random
import subprocess
import threading
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

import pyweb.sync
from pyweb.bulk import job
from pyweb.bulk.files import read_requests, recorded
from pyweb.errors import DeviceError
from pyweb.server.openai.routes import HANDLERS, MAX_BYTES
from pyweb.server.openai.runner import MAX_JOBS, Runner
from pyweb.weights.atomic import locked
from tests.cli import in_process
from tests.cli.support import command, error_in
from tests.server.openai.support import PATIENCE, strictly, until
from tests.support import DATA, ROOT, TINY
from tests.text.properties import EFFORT, examples

FLAGS = "--device", "cpu", "--quant", "f16"
LLAMA = "--model", TINY / "llama"


def request(name, url="/v1/chat/completions", **body):
    chat = {"model": "llama", "messages": [{"role": "user", "content": f"{name}?"}], "max_tokens": 3, "seed": 1}
    body = chat | body if url == "/v1/chat/completions" else body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in é.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_bytes(b"\n".join(each if isinstance(each, bytes) else each.encode() for each in lines))

    def run(self, *flags):
        return in_process.pyweb("batch", self.input, self.output, *FLAGS, *flags)

    def records(self):
        return [json.loads(line) for line in self.output.read_text("ascii").splitlines()]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def said(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


def test_each_line_gets_its_answer_or_its_error_in_order(files):
    lines = [
        (request("long", max_tokens=30), "long", None),
        ("{not json", None, "invalid_json"),
        (
            request("too long", messages=[{"role": "user", "content": "sky " * 9000}]),
            "too long",
            "context_length_exceeded",
        ),
        (request("streamed", stream=True), "streamed", None),
        (request("café").encode("latin-1"), "caf\ufffd", "invalid_json"),
        (request("vector", "/v1/embeddings", model="bert", input="Sky"), "vector", None),
        (request("items", "/v1/responses", model="llama", input="Sky", max_output_tokens=2), "items", None),
        (request("other", model="gpt-4o"), "other", "model_not_found"),
        (request("nan", temperature=float("nan")), "nan", "invalid_json"),
        (request("route", "/v1/images"), "route", "invalid_value"),
        ('{"url": "/v1/embeddings", "body": {}}', None, "missing_required_parameter"),
        (request("huge", user="a" * 2 * MAX_BYTES), None, "request_too_large"),
        (request("last\u2028line"), "last\u2028line", None),
    ]
    files.write("", *(line for line, _, _ in lines))
    done = files.run(*LLAMA, "--model", TINY / "bert")
    assert (done.returncode, done.stdout) == (0, b"") and done.stderr.endswith(b"5 answered, 8 refused.\n")
    records = files.records()
    assert [(each["custom_id"], (each["error"] or {}).get("code")) for each in records] == [each[1:] for each in lines]
    assert [each["response"]["status_code"] == 200 for each in records] == [code is None for _, _, code in lines]
    assert records[1]["error"]["message"].startswith("line 3: ") and len({each["id"] for each in records}) == len(lines)
    assert strictly(CreateEmbeddingResponse, records[5]["response"]["body"]).model == "bert"
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as model:
        for record, tokens in (records[0], 30), (records[3], 3):
            strictly(ChatCompletion, record["response"]["body"])
            assert said(record) == model.generate(record["custom_id"] + "?", max_tokens=tokens, seed=1).text


def test_the_model_may_be_named_only_in_the_file_or_only_by_the_flag(files):
    for body, flags in ({"model": str(TINY / "bert")}, ()), ({}, ("--model", TINY / "bert")):
        files.write("[]", request("a", "/v1/embeddings", input="Sky", **body))
        files.output.unlink(missing_ok=True)
        assert files.run(*flags).returncode == 0 and files.records()[1]["response"]["body"]["model"] == "bert"


def test_a_killed_job_goes_on_with_no_line_lost_or_repeated(files):
    names = [f"Why {number}" for number in range(3 * MAX_JOBS)]
    files.write(*map(request, names))
    with subprocess.Popen(command("batch", files.input, files.output, *FLAGS, *LLAMA), cwd=ROOT) as process:
        try:
            until(lambda: files.output.exists() and b"\n" in files.output.read_bytes())
        finally:
            process.kill()
    kept = files.output.read_bytes().rpartition(b"\n")[0]
    assert files.run(*LLAMA).returncode == 0
    assert [record["custom_id"] for record in files.records()] == names
    assert (finished := files.output.read_bytes()).startswith(kept)
    assert files.run("--model", "not/loaded").returncode == 0 and files.output.read_bytes() == finished


def test_a_stored_output_is_continued(files):
    """The ids in the sample must stay those of its requests, or jobs that are under way could not resume."""
    files.input, stored = DATA / "batch" / "requests.jsonl", (DATA / "batch" / "unfinished.jsonl").read_bytes()
    files.output.write_bytes(stored)
    assert b"after 2 of 3" in files.run(*LLAMA).stderr
    assert files.output.read_bytes().startswith(stored.rpartition(b"\n")[0]) and len(files.records()) == 3


LINES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"), max_size=8) | st.just("{}")


@examples(150)
@given(
    texts=st.lists(LINES, min_size=1, max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    kept=st.floats(0, 1),
    zeros=st.integers(0, 2),
)
def test_any_saved_form_reads_the_same_and_any_cut_resumes(tmp_path_factory, texts, encoding, ending, kept, zeros):
    files = Files(tmp_path_factory.getbasetemp())
    files.write(*texts)
    lines = list(read_requests(files.input))
    assert [line.data.decode() for line in lines] == [text for text in texts if text.strip()]
    files.input.write_bytes((ending.join(texts) + ending).encode(encoding))
    assert list(read_requests(files.input)) == lines

    whole = b"".join(line.answered("{}") for line in lines)
    cut = whole[: int(kept * len(whole))]
    files.output.write_bytes(cut + b"\0" * zeros * (cut != whole))
    with files.output.open("r+b") as output:
        done = len(list(recorded(output, iter(lines))))
    assert done == cut.count(b"\n")
    assert files.output.read_bytes() + b"".join(line.answered("{}") for line in lines[done:]) == whole


def test_a_damaged_line_gets_one_record_and_is_never_a_failure_of_the_job(files):
    rng, lines = random.Random(0), [request("whole").encode()]
    pieces = [b"", b"[" * 5000, b"9" * 5000, rb"\ud800", b"1e999", b"null", b"\xef\xbb\xbf"]
    pieces += (bytes([byte]) for byte in b'"\\{}[],:-0\0\x1c\x85\xff')
    for _ in range(200 * EFFORT):
        line = bytearray(lines[0])
        for start in rng.sample(range(len(line)), rng.randint(1, 2)):
            line[start : start + rng.choice([0, 1, 5])] = rng.choice(pieces)
        lines.append(bytes(line))
    files.write(*lines)
    assert files.run(*LLAMA).returncode == 0
    statuses = [record["response"]["status_code"] for record in files.records()]
    assert len(statuses) == len(lines) and {200, 400} <= set(statuses) <= {200, 400, 404}


@pytest.mark.parametrize("other", ["notes", "notes\n", "\n", "edited", "shorter", "itself"])
def test_a_file_that_is_not_this_jobs_output_is_left_alone(files, other):
    files.write(request("a"), request("b"))
    records = b"".join(line.answered("{}") for line in read_requests(files.input))
    files.output.write_bytes(records if other in ("edited", "shorter") else other.encode())
    if other == "itself":
        files.output = files.input
    else:
        files.write(request("a"), "" if other == "shorter" else request("b", seed=2))
    before = files.output.read_bytes()
    assert "name a new output file" in error_in(files.run(*LLAMA))
    assert files.output.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "no requests"),
        (request("a", model=None), "--model"),
        *((json.dumps([json.loads(request("a"))], indent=indent), "no array") for indent in (None, 2)),
        (request("a").encode("utf-16-le"), "save it as UTF-8"),
        (request("a").encode("utf-16")[:-1], "not whole UTF-16"),
        (None, "cannot read"),
    ],
)
def test_an_input_that_cannot_work_writes_nothing(files, content, cause):
    if content:
        files.write(content)
    assert cause in error_in(files.run()) and not files.output.exists()


def test_a_second_run_a_folder_and_a_job_with_no_answer_are_errors(files):
    files.write(request("a", "/v1/images"), "[]")
    with locked(files.output, None):
        assert "another run" in error_in(files.run(*LLAMA))
    assert "every request was refused, as in line 2: the body is JSON but not an object" in error_in(files.run(*LLAMA))
    files.output = files.output.parent
    assert "not a regular file" in error_in(files.run(*LLAMA))


def test_a_failed_device_stops_the_job_and_blames_no_line(files, monkeypatch):
    async def lost(*_):
        raise DeviceError("the GPU is lost")

    files.write(request("a"), request("b"))
    with monkeypatch.context() as patch:
        patch.setitem(HANDLERS, "/v1/chat/completions", lost)
        assert "run the command again" in error_in(files.run(*LLAMA))
    assert files.run(*LLAMA).returncode == 0 and [each["error"] for each in files.records()] == [None, None]


def test_lines_go_on_behind_a_slow_one_but_only_as_far_as_memory_allows(files, monkeypatch):
    files.write(request("slow", user="slow"), *(request(f"{number:04}") for number in range(1000)))
    read, stalled, wait = [], threading.Event(), job.futures.wait

    async def answer(body, *_):
        while b'"slow"' in body and not stalled.is_set():
            await asyncio.sleep(0.005)
        return json.dumps("a" * 10_000)

    def notice_the_stall(running, **options):
        if len(running) == 1:  # Only the slow line is left, and no other has taken the free places.
            stalled.set()
        return wait(running, PATIENCE, **options)

    monkeypatch.setitem(HANDLERS, "/v1/chat/completions", answer)
    monkeypatch.setattr(job.futures, "wait", notice_the_stall)
    monkeypatch.setattr(job, "MAX_HELD_BYTES", 2_000_000)
    with Runner() as runner:
        records = job.answer_lines(runner, (read.append(line) or line for line in read_requests(files.input)))
        assert b'"slow"' in next(records) and 190 < len(read) <= 200 + MAX_JOBS
        assert len(list(records)) == 1000


def test_a_full_disk_is_blamed_on_the_output(files, monkeypatch):
    files.write(request("a"))
    monkeypatch.setattr(job, "answer_lines", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert error_in(files.run(*LLAMA)).endswith(
        "out.jsonl: No space left on device; free some space or choose another place"
    )
