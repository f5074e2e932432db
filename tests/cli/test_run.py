import json

import pytest

import pyweb.sync as library
from pyweb.cli.terminal import printable
from tests.cli import support
from tests.cli.in_process import error_of, pyweb, result_of
from tests.cli.support import MODEL, NO_DRIVER, RUN
from tests.support import TINY, altered
from tests.text.overstepping import OVERSTEPPING


def test_the_answer_alone_goes_to_standard_output(answer):
    assert pyweb(*RUN, "Hello").stdout.decode() == printable(answer("Hello").text) + "\n"


def test_json_and_the_sampler_flags(answer):
    settings = {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.3, "seed": 7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    result = result_of(*RUN, *flags, "--system", "Be brief.", "Hello")
    expected = answer([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}], **settings)
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert (result["finish_reason"], result["device"], result["usage"]["completion_tokens"]) == ("length", "cpu", 12)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_flag(answer, name):
    found = result_of(*RUN, f"--{name.replace('_', '-')}=-2", "Hello")["token_ids"]
    assert found == answer("Hello", **{name: -2}).token_ids != answer("Hello").token_ids


def test_logprobs_are_in_the_json_only_if_they_are_asked_for(answer):
    fields = {"text", "parsed", "reasoning", "token_ids", "finish_reason", "usage", "device"}
    assert result_of(*RUN, "Hello").keys() == fields
    found, expected = result_of(*RUN, "--logprobs=2", "Hello")["logprobs"], answer("Hello", logprobs=2).logprobs
    assert [(each["token_id"], len(each["top"])) for each in found] == [(each.token_id, 2) for each in expected]
    assert [each["logprob"] for each in found] == pytest.approx([each.logprob for each in expected], abs=1e-3)
    assert "add --json" in error_of(*RUN, "--logprobs=0", "Hello")


def test_speculation_can_be_turned_off():
    repeating = [*RUN, "--frequency-penalty=-2", "--max-tokens=60", "Hello"]
    on, off = result_of(*repeating), result_of(*repeating, "--no-speculate")
    assert on["token_ids"] == off["token_ids"]
    assert on["usage"]["drafted_tokens"] > off["usage"]["drafted_tokens"] == 0


def test_piped_input_alone_and_after_an_argument(answer):
    assert result_of(*RUN, piped="é\r\nb\r\n".encode("utf-16"))["token_ids"] == answer("é\nb").token_ids
    assert result_of(*RUN, "Sum up:", piped=b"text\n")["token_ids"] == answer("Sum up:\n\ntext").token_ids


def test_without_a_driver_it_says_so_and_answers_on_the_cpu(answer):
    done = support.pyweb("run", *MODEL, "--temperature=0", "--max-tokens=12", "--json", "Hello", environment=NO_DRIVER)
    assert json.loads(done.stdout)["token_ids"] == answer("Hello").token_ids
    (notice,) = done.stderr.decode().splitlines()
    assert "runs on the CPU" in notice
    assert "no WebGPU adapter" in support.error_of("run", *MODEL, "--device=gpu", "Hello", environment=NO_DRIVER)


def test_one_line_errors(tmp_path):
    assert "nowhere" in error_of("run", "--model", tmp_path / "nowhere", "Hello")
    assert "'gpt9' is not supported" in error_of(
        "run", "--model", altered("llama", tmp_path / "m", model_type="gpt9"), "Hi"
    )


def test_a_schema_from_a_file(answer, tmp_path):
    schema = {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 1, "maxItems": 1}
    (file := tmp_path / "mon schéma.json").write_text(json.dumps(schema, ensure_ascii=False), "utf-16")
    result = result_of(*RUN, "--schema", file, "--max-tokens=40", "Hello")
    assert result["parsed"] in (["é"], [1])
    assert result["text"] == answer("Hello", schema=schema, max_tokens=40).text
    cut_off = pyweb(*RUN, "--schema", file, "--max-tokens=2", "Hello")
    assert (cut_off.returncode, b"cut off" in cut_off.stderr) == (1, True)


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "is not JSON"), ("null", "not a JSON Schema"), ('{"contains": {}}', "'contains'")]
)
def test_a_bad_schema_is_refused_before_the_model_is_looked_for(tmp_path, text, cause):
    (file := tmp_path / "schema.json").write_text(text)
    assert cause in error_of("run", "--model", tmp_path / "nowhere", "--schema", file, "Hello")


@pytest.mark.parametrize("flag", ["--max-tokens=0", "--stop=", "--top-p=2"])
def test_a_bad_setting_is_refused_before_the_model_is_looked_for(tmp_path, flag):
    assert "must be" in error_of("run", "--model", tmp_path / "nowhere", flag, "Hello")


def test_a_stop_string(answer):
    text = answer("Hello").text
    stop = next(text[i : i + 2] for i in range(3, len(text)) if text[i : i + 2].isalpha())
    result = result_of(*RUN, "--stop", "never", "--stop", stop, "Hello")
    assert (result["text"], result["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_any_listed_end_token_ends_the_answer(answer, tmp_path):
    whole = answer("Hello").token_ids
    model = altered("llama", tmp_path / "model", eos_token_id=[2, whole[5]])
    result = result_of(*RUN, "--model", model, "Hello")
    assert (result["token_ids"], result["finish_reason"]) == (whole[: whole.index(whole[5])], "stop")


def test_spare_rows_of_the_token_table_are_never_chosen():
    tokens = result_of(*RUN, "--model", TINY / "qwen3", "--raw", "--max-tokens=24", "Hello")["token_ids"]
    with library.load(TINY / "qwen3", quant="f16", device="cpu") as model:
        best = model.logits(model.tokenizer.encode("Hello") + tokens, last=len(tokens) + 1).argmax(axis=1)
        assert best[:-1].max() >= model.tokenizer.size > max(tokens)


@pytest.mark.parametrize(("template", "cause"), OVERSTEPPING, ids=["prying", "endless"])
def test_a_template_that_pries_or_never_ends(tmp_path, monkeypatch, template, cause):
    monkeypatch.setattr("pyweb.text.chat.RENDER_SECONDS", 0.1)
    (altered("llama", tmp_path / "model") / "chat_template.jinja").write_text(template)
    assert cause in error_of(*RUN, "--model", tmp_path / "model", "Hello")


def test_characters_are_printed_whole_though_their_tokens_are_not(tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps({"const": "你好 🌍 👩‍👩‍👧 𠮷"}))
    forced = [*RUN, "--schema", file, "Hello"]
    assert pyweb(*forced, "--max-tokens=80").stdout.decode().strip() == '"你好 🌍 👩‍👩‍👧 𠮷"'
    inside_the_last = len(result_of(*forced, "--max-tokens=80")["token_ids"]) - 3
    assert pyweb(*forced, f"--max-tokens={inside_the_last}").stdout.decode().strip() == '"你好 🌍 👩‍👩‍👧 \ufffd'


def test_arguments_that_the_locale_cannot_decode_are_utf_8(answer):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = support.result_of(*RUN, "--system=雨", "--stop=🌍", "é", environment=ascii_only)
    expected = answer([{"role": "system", "content": "雨"}, {"role": "user", "content": "é"}])
    assert (result["token_ids"], result["usage"]["prompt_tokens"]) == (expected.token_ids, expected.usage.prompt_tokens)
    assert "the prompt is neither UTF-8" in error_of(*RUN, b"caf\xe9".decode(errors="surrogateescape"))
