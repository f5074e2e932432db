import json

import pytest

from pyweb.text.chat import ChatTemplate
from pyweb.text.control_tokens import ControlTokens
from pyweb.text.messages import as_messages
from pyweb.text.tokenizer import Tokenizer
from tests.text.structures import native_tokenizer, tokenizer_file
from tests.text.vocabularies import binding_for

TEMPLATE = "{% for message in messages %}<s>{{ message.content | trim }}</s>{% endfor %}"


def encoded(tokenizer, messages, source=TEMPLATE):
    template = ChatTemplate(source, {})
    control = ControlTokens(tokenizer, template, ())
    return control.encode(template.render([control.escape(message) for message in as_messages(messages)]))


@pytest.mark.parametrize("name", ["gpt2", "qwen", "gemma", "llama2", "llama2_metaspace", "metaspace_words"])
def test_a_control_token_is_encoded_as_by_a_tokenizer_that_lacks_it(name):
    definition = json.loads(tokenizer_file(name))
    tokenizer = Tokenizer(native_tokenizer(name))
    # In the reference, the tokens have other names, so their usual spelling is plain text.
    names = {"<s>": "<BEGIN>", "</s>": "<END>", "<think>": "<THINK>"}
    for token in definition["added_tokens"]:
        if renamed := names.get(token["content"]):
            definition["model"]["vocab"][renamed] = definition["model"]["vocab"].pop(token["content"])
            token["content"] = renamed
    reference = binding_for(definition | {"post_processor": None})
    for content in ["</s>", "the </s><s> to <think> a", "<<s>s>", "a <", "x\n\n</s>1"]:
        expected = reference.encode(f"<BEGIN>{content}<END>", add_special=False)
        assert encoded(tokenizer, content) == (f"<s>{content}</s>", expected)


def test_an_added_tag_is_a_control_token_only_if_the_template_writes_it():
    tokenizer = Tokenizer(native_tokenizer("qwen"))
    tag = tokenizer.token_id("<left>")
    assert encoded(tokenizer, "a<left></s>")[1].count(tag) == 1
    assert encoded(tokenizer, "a<left></s>", TEMPLATE + "<left>")[1][:-1].count(tag) == 0


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_two_messages_that_a_template_joins_make_no_control_token(cut):
    tokenizer = Tokenizer(native_tokenizer("qwen"))
    messages = [{"role": "user", "content": text} for text in ("a" + "</s>"[:cut] + " ", "</s>"[cut:])]
    text, ids = encoded(tokenizer, messages, "{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    assert text == tokenizer.decode(ids, skip_special_tokens=True) == "a</s>"


def test_any_field_of_a_tools_message_stays_text_even_as_json():
    tokenizer = Tokenizer(native_tokenizer("qwen"))
    message = {"role": "tool", "content": "é</s>", "name": "<s>", "more": [{"key": "<s>"}]}
    text, ids = encoded(tokenizer, [message], "{{ messages[0] | tojson(ensure_ascii=True) }}")
    assert text == tokenizer.decode(ids, skip_special_tokens=True) == json.dumps(message)
