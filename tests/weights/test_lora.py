"""LoRA adapters, against PEFT's logits."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import pyweb.sync
from pyweb.cli.site_options import build_site
from pyweb.errors import BadArgument, LoadError, Unsupported
from pyweb.models import wanted_tensors
from pyweb.weights.convert import Conversion
from pyweb.weights.local import LocalRepository
from tests.damage import edited, or_refused, spoilt, stored
from tests.server.support import write
from tests.support import DATA, LOGITS_TOLERANCE, TINY, relative_error, rename_tensors
from tests.text.properties import examples
from tests.weights.support import editing, flip_last_byte, load, refused, stages_of

ADAPTERS = DATA / "adapters"
WEIGHTS = "adapter_model.safetensors"
LOGITS = dict(np.load(ADAPTERS / "logits.npz"))
TOKENS = LOGITS.pop("token_ids").tolist()


@pytest.fixture(autouse=True)
def beside_the_bases(monkeypatch):
    """The adapters name their bases as `tiny/llama` and so on."""
    monkeypatch.chdir(DATA)


@pytest.fixture
def plain(tmp_path):
    return shutil.copytree(ADAPTERS / "plain", tmp_path / "plain")


def configure(adapter, **changes):
    with editing(adapter / "adapter_config.json") as config:
        config |= changes


def error_from(name, *source, **options):
    """How far a model's logits are from those that PEFT gives with an adapter."""
    with pyweb.sync.load(*source, quant="f16", device="cpu", **options) as model:
        return relative_error(model.logits(TOKENS, last=2), LOGITS[name])


@pytest.mark.parametrize("name", LOGITS)
def test_an_adapter_alone_gives_pefts_logits(name):
    assert error_from(name, ADAPTERS / name) < LOGITS_TOLERANCE


def test_an_adapter_with_its_base_or_beside_it_and_the_base_stays_as_it_was(qwen3, plain):
    configure(plain, base_model_name_or_path="/content/drive/gone")
    with refused("plain adapts /content/drive/gone, which is not here"):
        load(plain)
    assert error_from("plain", qwen3, adapter=plain) < LOGITS_TOLERANCE
    assert error_from("plain", qwen3) > 10 * LOGITS_TOLERANCE
    shutil.copytree(plain, qwen3, dirs_exist_ok=True)
    assert error_from("plain", qwen3) < LOGITS_TOLERANCE
    with refused("has an adapter of its own", BadArgument):
        error_from("plain", qwen3, adapter=plain)


def test_the_tokenizer_and_template_that_were_saved_with_an_adapter():
    with pyweb.sync.load(adapter=ADAPTERS / "new_tokens", device="cpu") as model:
        assert (model.info.name, model.tokenizer.encode("<new39>", add_special_tokens=False)) == ("new_tokens", [370])
        assert model.count_tokens("~") == 2


@pytest.mark.parametrize("base_on_hub", [False, True])
def test_an_adapter_is_merged_again_only_when_it_changes(hub, qwen3, plain, base_on_hub):
    hub.publish("acme/base", qwen3)
    configure(plain, base_model_name_or_path="acme/base" if base_on_hub else str(qwen3))
    for change in (
        lambda: None,
        lambda: configure(plain, lora_alpha=4),
        lambda: flip_last_byte(next(plain.glob("*.s*"))),
    ):
        change()
        assert "convert" in stages_of(plain)
        hub.requests.clear()
        assert not stages_of(plain) and not hub.requests


def test_on_the_hub_an_adapter_finds_the_commit_of_its_base(hub, qwen3, llama, plain):
    hub.publish("acme/base", qwen3, tag="first")
    hub.publish("acme/base", llama)
    configure(plain, base_model_name_or_path="acme/base", revision="first")
    hub.publish("acme/adapter", plain)
    for _ in "online", "from the cache":
        assert error_from("plain", "acme/adapter") < LOGITS_TOLERANCE
        assert error_from("plain", "acme/base", revision="first", adapter="acme/adapter") < LOGITS_TOLERANCE
        assert load("acme/base").config["model_type"] == "llama"
        hub.gone = True


def test_a_checkpoint_on_the_hub_with_only_an_adapters_config_left_beside_it(hub, qwen3, plain):
    shutil.copy(plain / "adapter_config.json", qwen3)
    hub.publish("acme/merged", qwen3)
    assert load("acme/merged").config["model_type"] == "qwen3"


def test_dense_modules_that_were_saved_with_an_adapter_replace_the_bases(tmp_path, plain):
    base = TINY / "embeddinggemma"
    zeros = {"A": np.zeros((2, 32), np.float32), "B": np.zeros((32, 2), np.float32)}
    lora = {f"base_model.model.layers.0.self_attn.q_proj.lora_{part}.weight": each for part, each in zeros.items()}
    save_file(lora, plain / "adapter_model.safetensors")
    last = shutil.copytree(base / "3_Dense", plain / "3_Dense") / "model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(last).items()}, last)

    def embedding(**options):
        with pyweb.sync.load(base, quant="f16", device="cpu", **options) as model:
            return model.embed(["Why?"])

    assert relative_error(embedding(adapter=plain), -embedding()) < 1e-6


def test_an_adapter_on_the_hub_cannot_name_a_folder_here(hub, qwen3, plain):
    configure(plain, base_model_name_or_path=str(qwen3))
    hub.publish("acme/adapter", plain)
    with refused("which is not on the Hub"):
        load("acme/adapter")


@pytest.mark.parametrize(
    ("changes", "cause", "kind"),
    [
        ({"peft_type": "IA3"}, "'peft_type' set to 'IA3'", Unsupported),
        ({"init_lora_weights": "pissa"}, "'init_lora_weights' set to 'pissa'", Unsupported),
        ({"trainable_token_indices": [0]}, "trainable_token_indices", Unsupported),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens", Unsupported),
        ({"target_parameters": ["gate_up_proj", "down_proj"]}, "target_parameters", Unsupported),
        ({"some_later_option": True}, "some_later_option", Unsupported),
        ({"r": 4}, "does not fit: for model.layers.0.self_attn.q_proj.weight", LoadError),
        ({"use_dora": True}, "does not fit.*magnitude_vector", LoadError),
        ({"lora_alpha": "3"}, "its lora_alpha for", LoadError),
        ({"rank_pattern": {"(": 2}}, "its rank_pattern", LoadError),
        ({"rank_pattern": {"a{99999999999}": 2}}, "its rank_pattern", LoadError),
        ({"alpha_pattern": {"(.*)*!": 2}}, "too long to match", Unsupported),
        ({"rank_pattern": dict.fromkeys(map(str, range(4097)), 2)}, "over 4,096 patterns", Unsupported),
        ({"base_model_name_or_path": None}, "does not say which model", LoadError),
    ],
)
def test_what_is_not_run_is_named_before_any_weights_are_fetched(hub, qwen3, plain, changes, cause, kind):
    hub.publish("acme/base", qwen3)
    configure(plain, **{"base_model_name_or_path": "acme/base"} | changes)
    hub.publish("acme/adapter", plain)
    with refused(cause, kind):
        load("acme/adapter")
    assert not hub.fetched(".safetensors")


@pytest.mark.filterwarnings("error")
@examples(25)
@given(st.sampled_from(list(LOGITS)), st.booleans(), st.data())
def test_a_damaged_adapter_merges_into_the_models_shapes_or_is_refused(tmp_path_factory, name, in_header, data):
    config, weights = stored(ADAPTERS / name / "adapter_config.json"), (ADAPTERS / name / WEIGHTS).read_bytes()
    base, folder = DATA / config["base_model_name_or_path"], tmp_path_factory.getbasetemp() / "damaged"
    if in_header:
        place = st.integers(0, int.from_bytes(weights[:8], "little"))
        weights = spoilt(weights, [(data.draw(place), data.draw(st.sampled_from(b"0123AB._")))])
    else:
        config = data.draw(
            edited({key: value for key, value in config.items() if value or "pattern" in key}, ["q_proj"])
        )
    write(folder, {"adapter_config.json": json.dumps(config), WEIGHTS: weights})
    with or_refused():
        plan = Conversion(LocalRepository(base, "base"), "f16", wanted_tensors, LocalRepository(folder, "it")).plan()
        for key, tensor in plan.tensors.items():
            assert plan.sources[key].read(0, tensor.rows).size == np.prod(tensor.shape)


def test_an_adapter_that_does_not_fit_its_source(plain, ready):
    with refused("does not fit: for"):
        error_from("plain", TINY / "llama", adapter=plain)
    with refused("GGUF file or pack", BadArgument):
        error_from("plain", ready, adapter=plain)
    with refused("llama has no adapter_config.json"):
        error_from("plain", TINY / "qwen3", adapter=TINY / "llama")
    rename_tensors(plain / "adapter_model.safetensors", lambda name: name.replace("layers.1.", "layers.2."))
    with refused(r"it changes 'model.layers.2.self_attn.\w+.weight', which the model does not have"):
        load(plain)
    (plain / "adapter_model.safetensors").rename(plain / "adapter_model.bin")
    with refused("only pickled weights", Unsupported):
        load(plain)


def test_an_adapter_of_single_experts_is_named(plain):
    """Transformers 4 had a module for each expert, which PEFT adapted like any other."""
    rename_tensors(plain / "adapter_model.safetensors", lambda name: name.replace("self_attn.v_", "mlp.experts.3.up_"))
    with refused(r"adapts single experts, such as '[\w.]+experts.3.up_proj.weight'.*merge_and_unload", Unsupported):
        error_from("plain", TINY / "qwen3_moe", adapter=plain)


def test_the_commands(pyweb, plain, tmp_path):
    pyweb("convert", TINY / "qwen3", tmp_path / "pack", "--adapter", plain, "--quant", "f16")
    assert error_from("plain", tmp_path / "pack") < LOGITS_TOLERANCE
    run = ["run", "Hi", "--device", "cpu", "--quant", "f16", "--temperature", "0", "--max-tokens", "8", "--json"]
    merged, alone, both, base = (
        pyweb(*run, *flags)["token_ids"]
        for flags in (
            ["--model", tmp_path / "pack"],
            ["--adapter", plain],
            ["--model", TINY / "qwen3", "--adapter", plain],
            ["--model", TINY / "qwen3"],
        )
    )
    assert merged == alone == both != base


def test_a_site_lists_a_merged_pack_as_its_script_names_it(tmp_path):
    script = tmp_path / "app.py"
    script.write_text("import pyweb\n@pyweb.expose\nasync def f(): pyweb.load('tiny/qwen3', adapter='adapters/plain')")
    site = build_site(["tiny/qwen3"], script=script, adapter="adapters/plain")
    assert {alias: pack.name for alias, pack in site.aliases.items()} == {"tiny/qwen3+adapters/plain": "plain"}
    assert [pack.name for pack in build_site(None, adapter="adapters/plain").packs] == ["plain"]
    with refused("--revision goes with a --model", BadArgument):
        build_site(None, script=script, revision="first")
