"""/health and /metrics, which Prometheus's own parser reads."""

import threading
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pyweb.engine.scheduler import NOT_FINITE_MESSAGE
from pyweb.errors import DeviceError
from pyweb.server.openai import metrics
from tests.server.openai.support import CHAT, EMBEDDER, END, asking, refusal, scripted, until


def scrape(api, model=CHAT):
    families = text_string_to_metric_families(api.http.get(api.url + "metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {each.name.removeprefix("pyweb_"): each.value for each in samples if each.labels in ({}, {"model": model})}


def test_the_counters_add_up_to_the_answers_usage(api):
    before, embedded = scrape(api), scrape(api, EMBEDDER)["prompt_tokens_total"]
    usages = [api.chat("Count me", max_tokens=5, seed=1).json()["usage"] for _ in range(2)]
    grown = {name: value - before[name] for name, value in scrape(api).items()}
    assert grown["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert grown["generation_tokens_total"] == sum(usage["completion_tokens"] for usage in usages) == 10
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown["cached_prompt_tokens_total"] == cached > 0
    embedded += api.client.embeddings.create(model=EMBEDDER, input="Sky").usage.prompt_tokens
    assert scrape(api, EMBEDDER)["prompt_tokens_total"] == embedded


def test_the_gauges_follow_a_request(api):
    gauges = "queue_length", "sequences_running", "kv_cache_usage_ratio"
    endless = asking(stream=True, temperature=0, logit_bias=dict.fromkeys(range(END + 1), -100))
    generated = scrape(api)["generation_tokens_total"]
    with api.client.chat.completions.create(**endless) as stream:
        next(stream)
        during = scrape(api)
    assert (during["queue_length"], during["sequences_running"]) == (1, 1) and 0 < during["kv_cache_usage_ratio"] <= 1
    assert during["generation_tokens_total"] > generated
    until(lambda: not any(map(scrape(api).get, gauges)))
    with scripted(api, threading.Event()):
        connections = [api.enqueue(asking()) for _ in range(3)]
        assert scrape(api)["queue_length"] == len(connections)


def test_the_speed_is_a_mean_over_the_last_ten_seconds(api, monkeypatch):
    monkeypatch.setattr(metrics, "time", clock := Mock())
    meter = metrics.Meter(api.runner.catalog[CHAT].model)
    for tenth in range(300):
        clock.monotonic.return_value = tenth / 10
        meter.add_generated(5)
    speeds = []
    for clock.monotonic.return_value in 29.99, 34.99, 40:
        speeds.append(meter.readings()["generation_tokens_per_second"])
    assert speeds == pytest.approx([50, 25, 0], abs=0.1)


def test_any_name_of_a_model_is_a_label(api, monkeypatch):
    name = 'a"} 1\n\\n é'
    monkeypatch.setitem(api.runner.catalog, name, api.runner.catalog[CHAT])
    assert scrape(api, name).keys() == scrape(api).keys()


def test_logits_that_are_not_finite_leave_the_server_healthy(api):
    with scripted(api, DeviceError(NOT_FINITE_MESSAGE)):
        api.chat()
    assert api.http.get(api.url + "health").json() == {"status": "ok"}


def test_a_model_whose_device_is_lost_is_loaded_again_once_there_is_a_device(api, monkeypatch):
    def answer():
        return api.chat(temperature=0, max_tokens=4)

    def gone(*_):
        raise DeviceError("the GPU is lost")

    before, lost, bystander = answer().json()["choices"], api.runner.catalog[CHAT], api.runner.catalog["bert"]
    lost.model._engine.workspace.device._worker.post(gone)  # Every later read fails.
    with monkeypatch.context() as patch:
        patch.setattr("pyweb.host.open_device", gone)
        assert [refusal(answer(), 500).code for _ in range(2)] == ["device_error"] * 2
        assert api.client.embeddings.create(model=EMBEDDER, input="Sky").data, "the other models go on meanwhile"
        assert refusal(api.http.get(api.url + "health"), 503).code == "device_error"
    until(lambda: api.http.get(api.url + "health").status_code == 200)
    assert answer().json()["choices"] == before
    assert lost.model.closed and api.runner.catalog["bert"] is bystander


def test_another_models_answer_does_not_hide_a_reload_that_failed(api, monkeypatch):
    def gone(*_):
        raise DeviceError("the GPU is lost")

    with scripted(api, gate := threading.Event()), monkeypatch.context() as patch:
        under_way = api.enqueue(asking())
        patch.setattr("pyweb.host.open_device", gone)
        api.runner.catalog[EMBEDDER].model._engine.workspace.device._worker.post(gone)
        assert api.http.post(api.url + "v1/embeddings", json={"model": EMBEDDER, "input": "Sky"}).status_code == 500
        gate.set()
        until(lambda: not api.runner.jobs)
        assert api.http.get(api.url + "health").status_code == 503
    under_way.close()
    until(lambda: api.http.get(api.url + "health").status_code == 200)
    assert api.client.embeddings.create(model=EMBEDDER, input="Sky").data
