"""Origins and keys."""

import openai
import pytest

from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.server.openai.routes import create_api
from tests.server.openai.support import Api, asking, refusal, scripted

FRIEND, KEY = "https://friend.example", "open-sesame"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os,openai-organization",
    "Access-Control-Request-Private-Network": "true",
}


@pytest.fixture(scope="module")
def locked(api):
    with hosted(create_app([], origins=[FRIEND], api=create_api(api.runner, [FRIEND], KEY))) as url:
        yield Api(url, api.runner, KEY)


@pytest.mark.parametrize("origin", ["https://foe.example", FRIEND + ".foe.example", "http://127.0.0.1:1", "null", ""])
def test_a_foreign_page_sets_nothing_to_work(api, locked, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain", "Authorization": f"Bearer {KEY}"}
    with scripted(api) as script:
        for server in (api, locked):
            response = server.http.post("chat/completions", json=asking(), headers=headers)
            assert refusal(response, 403).code == "origin_not_allowed"
            assert "Access-Control-Allow-Origin" not in response.headers
            assert refusal(server.http.options("chat/completions", headers=headers | PREFLIGHT), 403)
    assert not script.prompts


def test_the_sites_own_pages_are_let_in_but_not_through_a_foreign_name(api):
    assert api.http.get("models", headers={"Origin": api.url.rstrip("/")}).status_code == 200
    foreign = {"Origin": "http://foe.example", "Host": "foe.example"}
    with pytest.raises(openai.BadRequestError, match="--allow-host"):  # The client shows only an error that is JSON.
        api.client.models.list(extra_headers=foreign)
    assert api.http.get(api.url, headers=foreign).status_code == 400


def test_a_star_lets_any_page_in(api):
    with hosted(create_api(api.runner, ["*"])) as url:
        response = api.http.get(url + "v1/models", headers={"Origin": FRIEND})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, "*")


def test_a_named_origin_can_read_preflights_refusals_and_streams(locked):
    origin = {"Origin": FRIEND}
    preflight = locked.http.options("chat/completions", headers=origin | PREFLIGHT)
    assert preflight.headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    keyless = locked.http.get("models", headers=origin)
    with locked.client.chat.completions.create(**asking(stream=True, max_tokens=1), extra_headers=origin) as stream:
        for response, status in (preflight, 200), (keyless, 401), (stream.response, 200):
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (status, FRIEND)


def test_every_route_needs_the_key_and_the_page_and_health_do_not(locked):
    for wrong in (b"", b"Bearer", KEY.encode(), b"Basic open-sesame", b"Bearer open-sesam", b"Bearer \xff"):
        for path in ("models", "chat/completions", "completions", "embeddings", "rerank", "other"):
            error = refusal(locked.http.post(path, headers={"Authorization": wrong}), 401)
            assert error.code == "invalid_api_key" and "sesam" not in error.message
    with pytest.raises(openai.AuthenticationError):
        locked.client.with_options(api_key="other").models.list()
    assert len(locked.client.models.list().data) == 4
    statuses = [locked.http.get(locked.url + path).status_code for path in ("", "health", "metrics")]
    assert statuses == [200, 200, 401]
