"""Many clients share one device, and some of them disconnect or stop reading."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyweb.nn.step import MAX_SEQUENCES
from pyweb.server.openai.runner import MAX_JOBS
from tests.server.openai.support import CHAT, END, PATIENCE, asking, refusal, scripted, until


def test_32_clients_each_get_the_answer_that_they_would_get_alone(api, alone):
    together = threading.Barrier(32)

    def settings(number):
        return {"seed": number, "temperature": 1.0, "max_tokens": 4 + number % 5}

    def ask(number):
        together.wait()
        answer = api.client.chat.completions.create(**asking(f"Why {number}?", **settings(number)), stream=number < 16)
        if number < 16:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, range(32)))
    assert answers == [alone.generate(f"Why {number}?", **settings(number)).text for number in range(32)]
    assert len(set(answers)) == 32


def test_a_short_request_overtakes_a_long_one(api, alone):
    endless = asking(stream=True, temperature=0, logit_bias=dict.fromkeys(range(END + 1), -100))
    with api.client.chat.completions.create(**endless) as long:
        next(long)
        (job,) = api.runner.jobs
        short = api.chat("How?", seed=1, max_tokens=4).json()["choices"][0]["message"]["content"]
        assert not job.outcome.done()
    assert short == alone.generate("How?", seed=1, max_tokens=4).text
    until(lambda: not api.runner.jobs)


def test_the_prompts_of_one_request_run_together_and_leave_together(api):
    with scripted(api, threading.Event()) as script:
        connection = api.connection()
        connection.request("POST", "/v1/completions", json.dumps({"model": CHAT, "prompt": ["a"] * 64}))
        until(lambda: len(script.prompts) >= MAX_SEQUENCES)
        later = api.enqueue(asking("#later#"))
        until(lambda: len(script.prompts) > MAX_SEQUENCES)
        assert "#later#" in script.prompts[MAX_SEQUENCES]
        connection.close()
        until(lambda: script.finished == MAX_SEQUENCES)
        later.close()
    assert len(script.prompts) == MAX_SEQUENCES + 1


def test_requests_start_in_order_and_a_full_queue_says_when_to_come_back(api):
    gate = threading.Event()
    with scripted(api, gate) as script:
        connections = [api.enqueue(asking(f"#{number}#")) for number in range(MAX_JOBS)]
        full = api.chat()
        assert refusal(full, 429).code == "queue_full" and int(full.headers["Retry-After"]) > 0
        assert api.client.models.retrieve(CHAT).id == CHAT
        gate.set()
        assert {connection.getresponse().status for connection in connections} == {200}
        assert [int(prompt.split("#")[1]) for prompt in script.prompts] == list(range(MAX_JOBS))
        assert api.chat().status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_the_device(api, stream):
    with scripted(api, "Blue", threading.Event()) as script:
        connections = [api.enqueue(asking(stream=stream)) for _ in range(3)]
        until(lambda: len(script.prompts) == 3)
        assert script.finished == 0
        for left, connection in enumerate(connections, 1):
            connection.close()
            until(lambda left=left: (script.finished, len(api.runner.jobs)) == (left, 3 - left))


def test_an_answer_that_is_cut_off_leaves_no_trace_in_the_next(api, alone):
    with api.client.chat.completions.create(**asking(stream=True, temperature=0)) as endless:
        next(endless)
    answer = api.client.chat.completions.create(**asking(seed=1, max_tokens=8))
    assert answer.choices[0].message.content == alone.generate("Why?", seed=1, max_tokens=8).text


def test_a_client_that_stops_reading_blocks_nobody(api, monkeypatch):
    # Each event names its model, so a long name soon makes more than any socket holds.
    name = "long" * 50_000
    monkeypatch.setitem(api.runner.catalog, name, api.runner.catalog[CHAT])
    with scripted(api, "sky " * 100) as script:
        deaf = api.send(asking(model=name, stream=True))
        deaf.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        until(lambda: script.prompts)
        assert api.chat().json()["choices"][0]["message"]["content"] == "sky " * 100
        late = deaf.getresponse().read()
    assert len(late) > 16 << 20 and late.endswith(b"data: [DONE]\n\n")


def test_files_are_sent_while_the_models_thread_is_busy(api, monkeypatch):
    tokenizer, entered, released = api.runner.catalog[CHAT].model.tokenizer, threading.Event(), threading.Event()

    def slow_encode(text, **_):
        entered.set()
        assert released.wait(PATIENCE)
        return [5]

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    asked = api.send(asking(max_tokens=1))
    assert entered.wait(PATIENCE)
    try:
        folder = api.url + api.http.get(api.url + "site.json").json()["packs"][0]["url"]
        for file, stated in api.http.get(folder + "manifest.json").json()["files"].items():
            assert len(api.http.get(folder + file).content) == stated["size"]
    finally:
        released.set()
    assert asked.getresponse().status == 200
