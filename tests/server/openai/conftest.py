import pytest

import pyweb.sync
from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.server.openai.routes import create_api
from pyweb.server.openai.runner import Runner
from tests.browser.harness import finish
from tests.server.openai.support import CHAT, Api
from tests.support import TINY, altered

TEMPLATE = """\
{% if reasoning_effort %}Effort: {{ reasoning_effort }}. {% endif %}
{% if tools %}<tools>{{ tools | tojson }}</tools> Call as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.reasoning_content }}{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif +%}
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = altered("qwen3", tmp_path_factory.mktemp("api") / "chat")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def api(folder):
    sources = folder, TINY / "bert", TINY / "qwen3_embedding", TINY / "bert_reranker"
    packs = [finish(open_pack(source, "f16")) for source in sources]
    packs[0].name = CHAT  # A Hub id, so that the name has a slash.
    with Runner() as runner:
        for pack in packs:
            runner.load(pack, "cpu", None, "dense")
        with hosted(create_app(packs, api=create_api(runner))) as url:
            yield Api(url, runner)


@pytest.fixture(scope="session")
def alone(folder):
    """The chat model loaded directly, to compare the server's answers with."""
    with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
        yield model
