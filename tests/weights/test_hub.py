"""Models on a mock Hub."""

import asyncio
import errno
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._runtime import is_xet_available

from pyweb.errors import BadArgument, Error, Unsupported
from pyweb.host.native.files import map_file
from pyweb.loader import open_pack
from pyweb.weights import cache
from pyweb.weights.hub import _DOWNLOAD_SETTINGS, _USER_SETTINGS, HubRepository
from pyweb.weights.safetensors import read_header
from tests.support import DATA, rename_tensors
from tests.weights.server import HTML, Server
from tests.weights.support import contents, editing, flip_last_byte, load, refused

NAME = "acme/tiny"


def test_a_hub_model_is_converted_once_and_then_needs_no_network(hub, qwen3, packs):
    hub.publish(NAME, qwen3)
    reports = []
    pack = load(NAME, progress=lambda *report: reports.append(report))
    assert (pack.name, Path(pack.folder.location).parent) == (NAME, packs)
    size = (qwen3 / "model.safetensors").stat().st_size
    assert list(dict.fromkeys(stage for stage, _, _ in reports)) == ["download", "convert"]
    assert ("download", size, size) in reports
    assert not hub.fetched("expected.npz")
    hub.requests.clear()
    assert load(NAME).folder == load(NAME, "q8").folder == pack.folder
    assert not hub.requests
    assert pack.manifest.files == load(qwen3).manifest.files


def test_a_cut_download_resumes(hub, weights, qwen3, pauses):
    size = len(hub.files[weights])
    hub.mishaps[weights] = ["cut", "cut", "drop"]
    assert load(NAME).manifest.files == load(qwen3).manifest.files
    three_quarters = size // 2 + (size - size // 2) // 2
    assert hub.fetched(".safetensors") == [0, size // 2, three_quarters, three_quarters]


def test_a_download_that_keeps_failing_is_named_and_the_next_load_succeeds(hub, weights, qwen3, pauses):
    hub.mishaps[weights] = ["cut", *["drop"] * 20]
    with refused("model.safetensors cannot be fetched"):
        load(NAME)
    hub.mishaps.clear()
    assert load(NAME).manifest.files == load(qwen3).manifest.files


def test_progress_can_cancel_a_download_part_way(hub, weights, tmp_path, monkeypatch):
    """Xet would ignore the exception, so it must be off during the download, and only then."""
    monkeypatch.setitem(_DOWNLOAD_SETTINGS, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setitem(_USER_SETTINGS, "HF_HUB_DISABLE_XET", False)
    reports = []

    def progress(stage, done, total):
        reports.append((stage, done, is_xet_available()))
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        HubRepository(NAME).fetch(["model.safetensors"], progress)
    assert reports == [("download", 0, False), ("download", 1000, False)]
    assert not constants.HF_HUB_DISABLE_XET and constants.DOWNLOAD_CHUNK_SIZE > 1000
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


@pytest.mark.parametrize("offline_mode", [False, True])
def test_another_quantization_is_made_offline_from_the_earlier_download(hub, qwen3, monkeypatch, offline_mode):
    hub.publish(NAME, qwen3)
    automatic = load(NAME)
    hub.gone = True
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    assert load(NAME, "f16").quant == "f16"
    assert bool(hub.requests) != offline_mode
    assert load(NAME).folder == automatic.folder


def test_a_new_revision_is_taken_once_the_old_is_removed(hub, qwen3):
    hub.publish(NAME, qwen3)
    load(NAME)
    (qwen3 / "chat_template.jinja").write_text("newer")
    hub.publish(NAME, qwen3)
    cache.remove(*cache.entries())
    assert load(NAME).chat_template == "newer"


def test_a_pack_of_an_older_converter_is_not_used(hub, qwen3):
    hub.publish(NAME, qwen3)
    path = Path(load(NAME).folder.location)
    path.rename(path.with_name(path.name.rpartition("-")[0] + "-v0"))
    assert load(NAME).folder.location == str(path)


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(hub, qwen3):
    with editing(qwen3 / "config.json") as config:
        config["model_type"] = "mamba"
    hub.publish(NAME, qwen3)
    with refused("mamba.*llama", Unsupported):
        load(NAME)
    assert hub.fetched("config.json")
    assert not hub.fetched(".safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 32}, "with shape"),
        ({"attention_bias": True}, "lacks the tensor"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "whose head pyweb does not run"),
    ],
)
def test_weights_that_cannot_run_are_refused_by_their_header(hub, qwen3, changes, cause):
    with editing(qwen3 / "config.json") as config:
        config |= changes
    hub.publish(NAME, qwen3)
    with refused(cause, Error):
        load(NAME)
    assert not hub.fetched(".safetensors")


def test_a_multimodal_model_of_an_unknown_layout_is_named_before_its_weights_are_fetched(hub, llama):
    config = {"model_type": "unheard_of", "text_config": json.loads((llama / "config.json").read_text("utf-8"))}
    (llama / "config.json").write_text(json.dumps(config))
    rename_tensors(llama / "model.safetensors", lambda name: name.replace("model.", "model.words."))
    hub.publish(NAME, llama)
    with refused("multimodal model of the type 'unheard_of'", Unsupported):
        load(NAME)
    assert not hub.fetched(".safetensors")


@pytest.mark.parametrize("shared", [False, True])
def test_no_file_is_fetched_only_for_a_vision_tower(hub, tmp_path, shared):
    folder = shutil.copytree(DATA / "vision" / "qwen3_5_vision", tmp_path / "sharded")
    (weights := folder / "model.safetensors").rename(folder / "text.safetensors")
    shutil.copy(folder / "text.safetensors", folder / "tower.safetensors")
    flip_last_byte(folder / "tower.safetensors")  # The Hub's client fetches equal files once.
    names = read_header(map_file(folder / "text.safetensors"), "")
    in_tower = [name for name in names if ".visual." in name or (shared and "lm_head" in name)]
    homes = {name: f"{'tower' if name in in_tower else 'text'}.safetensors" for name in names}
    weights.with_suffix(".safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    hub.publish(NAME, folder)
    assert load(NAME).sees == bool(hub.fetched("tower.safetensors")) == shared
    assert load(folder).sees


def test_a_tokenizer_that_cannot_be_loaded_is_refused_before_the_weights_are_fetched(hub, qwen3):
    with editing(qwen3 / "tokenizer.json") as tokenizer:
        tokenizer["decoder"] = {"type": "Unheard of"}
    hub.publish(NAME, qwen3)
    with refused("cannot read tokenizer.json"):
        load(NAME)
    assert not hub.fetched(".safetensors")


def test_a_revision_pins_a_commit_and_leaves_the_newest_to_other_loads(hub, qwen3, llama):
    def family(revision, source=NAME, quant="auto"):
        return asyncio.run(open_pack(source, quant, revision=revision)).config["model_type"]

    first = hub.publish(NAME, qwen3, tag="refs/pr/1").split("/")[-2]
    hub.publish(NAME, llama)
    hub.refusals[f"/api/models/{NAME}/revision/v9"] = (404, "RevisionNotFound")
    with refused("has no such revision"):
        family("v9")
    for _ in "online", "from the cache":
        assert [family(first), family("refs/pr/1"), family(None)] == ["qwen3", "qwen3", "llama"]
        hub.gone = True
    assert family(first, quant="f16") == "qwen3"
    for revision, source in ("../x", NAME), (1, NAME), ("", NAME), (first, qwen3):
        with refused("revision", BadArgument):
            family(revision, source)


def test_a_misspelt_or_private_id(hub):
    with refused("acme/tinny is neither a folder here nor a model on the Hub.*spelling.*private"):
        load("acme/tinny")


def test_a_gated_model(hub, qwen3):
    hub.refusals[hub.publish(NAME, qwen3)] = (401, "GatedRepo")  # Its description is public; its files are not.
    with refused(f"{NAME} is gated; accept its terms at {hub.url}/{NAME}"):
        load(NAME)


def test_no_network(hub):
    hub.gone = True
    with refused(f"{NAME} is neither a folder here nor cached.*check the network"):
        load(NAME)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("HF_HUB_OFFLINE is set"):
        load(NAME)


def test_a_captive_portal_in_place_of_the_hub(hub):
    hub.files[f"/api/models/{NAME}"] = HTML
    with refused(f"{hub.url}/{NAME} did not answer as the Hub does"):
        load(NAME)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_web_page_in_place_of_a_hub_file_is_not_cached(hub, qwen3, packs, tmp_path, name):
    path = hub.publish(NAME, qwen3) + name
    hub.files[path] = HTML
    with refused(f"{hub.url}{path} is a web page"):
        load(NAME)
    assert not list(packs.glob("*"))
    assert HTML not in contents(tmp_path / "hub").values()


@pytest.mark.parametrize("mishap", ["cut", "reset", "flip"])
def test_a_bad_hub_download_is_repeated(hub, qwen3, mishap):
    hub.mishaps[hub.publish(NAME, qwen3) + "model.safetensors"] = [mishap]
    assert load(NAME).manifest.shards == load(qwen3).manifest.shards
    assert len(hub.fetched("model.safetensors")) == 2


def test_a_hub_repository_that_holds_a_pack(hub, ready):
    hub.publish(NAME, ready)
    assert contents(Path(load(NAME).folder.location)) == contents(ready)
    hub.requests.clear()
    with refused("pack in q8", BadArgument):
        load(NAME, "q4tp")
    assert load(NAME).quant == "q8"
    assert not hub.requests


@pytest.fixture
def weights(hub, qwen3):
    return hub.publish(NAME, qwen3) + "model.safetensors"


@pytest.fixture
def token(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")


def test_a_rate_limit_and_a_busy_hub_are_waited_out(hub, weights, qwen3, pauses):
    hub.mishaps[weights] = [(429, {"RateLimit": '"resolvers";r=0;t=40'}), (503, {})]
    assert load(NAME).manifest.shards == load(qwen3).manifest.shards
    assert pauses[0] >= 40 and len(pauses) == 2


def test_the_first_request_gets_three_tries_and_then_an_earlier_download_is_used(hub, weights, pauses):
    hub.mishaps[f"/api/models/{NAME}"] = [(429, {"Retry-After": 7}), (503, {})]
    assert (load(NAME).quant, pauses) == ("q8", [7, 2])
    hub.refusals["/"] = (503, "")
    assert (load(NAME, "f16").quant, pauses) == ("f16", [7, 2, 1, 2])


def test_a_rate_limit_on_the_first_request_says_what_helps(hub, pauses):
    hub.mishaps[f"/api/models/{NAME}"] = [(429, {"Retry-After": 300})]
    with refused("rate-limited.*hf auth login"):
        load(NAME)
    assert not pauses


def test_the_token_goes_to_the_hub_and_not_on_to_its_storage(hub, weights, token):
    with Server() as storage:
        storage.files["/blob"] = hub.files[weights]
        hub.mishaps[weights] = [(302, {"Location": f"{storage.url}/blob"})]
        load(NAME)
        storage.shutdown()
    assert (hub.logins, storage.logins) == ({"Bearer hf_made_up"}, {None})


def test_a_wrong_token(hub, token):
    hub.refusals["/api/"] = (401, "", "Invalid credentials in Authorization header")
    with refused("refused your token.*HF_TOKEN"):
        load(NAME)


def test_a_download_resumes_from_a_server_that_ignores_ranges(hub, weights, qwen3):
    hub.mishaps[weights], hub.ranges = ["cut"], False
    assert load(NAME).manifest.shards == load(qwen3).manifest.shards
    assert hub.fetched(weights) == [0, len(hub.files[weights]) // 2]


def test_no_more_is_stored_than_a_files_stated_size(hub, weights, qwen3, tmp_path):
    hub.mishaps[weights] = ["padded"]
    with refused("model.safetensors is longer than its stated size"):
        load(NAME)
    assert max(map(len, contents(tmp_path / "hub").values())) <= len(hub.files[weights])
    assert load(NAME).manifest.shards == load(qwen3).manifest.shards


@pytest.mark.posix
def test_a_flipped_byte_in_the_hubs_cache_is_never_converted(hub, weights, qwen3, tmp_path, monkeypatch):
    load(NAME)
    flip_last_byte(next((tmp_path / "hub").rglob("model.safetensors")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("model.safetensors does not match its SHA-256 hash"):
        load(NAME, "f16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load(NAME, "f16").manifest.shards == load(qwen3, "f16").manifest.shards


def test_a_full_disk_names_the_hubs_cache(hub, weights, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", full)
    with refused("cannot write to .*hub: No space left.*HF_HOME"):
        load(NAME)


@pytest.mark.filterwarnings("ignore:.*uses symlinks by default")
def test_without_symbolic_links_a_file_is_stored_once(hub, qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", Mock(side_effect=OSError(22, "A required privilege is not held")))
    hub.publish(NAME, qwen3)
    load(NAME), load(NAME, "f16")
    assert [*contents(tmp_path / "hub").values()].count((qwen3 / "model.safetensors").read_bytes()) == 1
