"""A LoRA adapter as PEFT saves it, which is merged into a checkpoint's weights while they are converted."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyweb.errors import LoadError, Unsupported
from pyweb.results import Progress
from pyweb.weights.checkpoint import HEAD, TABLE, check_type, file_tensor, peek_header, spellings
from pyweb.weights.formats import Floats
from pyweb.weights.parsing import damaged, is_positive, json_object
from pyweb.weights.plan import FileTensor, Readable
from pyweb.weights.repository import ADAPTER_CONFIG, Repository, read_text

_WEIGHTS = "adapter_model.safetensors"
_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    # The adapter's tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # These change nothing at inference.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
"""Any other option must be unset, since it may change what the adapter computes."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights`, such as PiSSA, also change the base's weights."""
_MAX_PATTERNS = 4096
_KEY = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.")
_NEVER_RUN = re.compile(r"(^|\.)((vision|audio|multi_modal)_\w+|visual|pooler|lm_head|cls|original_module)\.")
"""Parts of a model that pyweb may leave out, and whose adaptation then makes no difference."""

_Shapes = Mapping[str, tuple[int, ...]]


def base_of(adapter: Repository) -> tuple[str, str | None]:
    """The model that an adapter was trained on, and its revision."""
    config = _read_config(adapter)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (isinstance(base, str) and base.isprintable() and base.strip()):
        raise LoadError(f"{adapter.name} does not say which model it adapts; name that model, and this as its adapter")
    return base, str(revision) if revision else None


class Adapter:
    """The constructor reads the adapter's config and the names of its tensors, and refuses what it cannot merge."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self._name = repository, repository.name
        self._config = _read_config(repository)
        self._exceptions = {name: self._patterns(name) for name in ("rank_pattern", "alpha_pattern")}
        if _WEIGHTS not in repository.files:
            if "adapter_model.bin" in repository.files:
                raise Unsupported(f"{self._name} has only pickled weights, which can run code; save it as safetensors")
            raise LoadError(
                f"{self._name} lacks {_WEIGHTS}; add it, or remove {ADAPTER_CONFIG} if it is merged already"
            )
        self._entries = peek_header(repository, _WEIGHTS)
        self._changes: dict[str, dict[str, str]] = defaultdict(dict)
        """For each weight of the base, the adapter's tensors by their part: `A`, `B` and so on, or `whole`."""
        for key in self._entries:
            name = _WRAPPERS.sub("", key)
            target, part = (f"{lora[1]}.weight", lora[2]) if (lora := _KEY.fullmatch(name)) else (name, "whole")
            self._changes[target][part] = key

    def adapt(self, config: dict[str, Any]) -> dict[str, Any]:
        """The merged model's config. An adapter may add tokens, and changes a tied table and head separately."""
        for target in filter(None, map(self._target, (TABLE, HEAD, "embeddings.word_embeddings.weight"))):
            config = config | {"tie_word_embeddings": False}
            if (whole := self._changes[target].get("whole")) and (shape := self._entries[whole].shape):
                resized, text = {"vocab_size": shape[0]}, config.get("text_config")
                config |= {"text_config": text | resized} if text else resized
        return config

    def check(self, base: _Shapes, merged: _Shapes) -> None:
        """Refuses an adapter that does not fit the shapes of its `base`, or of the model that `adapt` describes."""
        targets = {target: name for name in merged if (target := self._target(name))}
        for target in self._changes.keys() - targets.keys():
            if ".experts." in target:
                cause = f"{self._name} adapts single experts, such as {target!r:.100}, which pyweb does not merge"
                raise Unsupported(f"{cause}; merge the adapter with PEFT's `merge_and_unload`, and load the result")
            if not _NEVER_RUN.search(target):
                raise self._misfit(f"it changes {target!r:.100}, which the model does not have")
        if not targets:
            raise self._misfit("it changes no weight that pyweb runs")
        for name, shape in merged.items():
            target = self._target(name)
            parts = self._changes[target] if target else {}
            if "whole" not in parts and base.get(name, base.get(TABLE)) != shape:
                raise self._misfit(f"it changes the size of the vocabulary, but has no {name} of that size")
            if target:
                self._check_parts(target, parts, shape)

    def merge(self, base: Mapping[str, Readable], merged: _Shapes, progress: Progress) -> dict[str, Readable]:
        """The tensors of the merged model. An output head that the base ties begins as the base's token table."""
        self.repository.fetch([_WEIGHTS], progress)
        tensors = {name: base[name if name in base else TABLE] for name in merged}
        for name in merged:
            if target := self._target(name):
                parts = {part: self._tensor(key) for part, key in self._changes[target].items()}
                weight = parts.pop("whole", tensors[name])
                tensors[name] = self._merged(target, weight, parts) if parts else weight
        return tensors

    def _tensor(self, key: str) -> FileTensor:
        return file_tensor(self.repository, [(_WEIGHTS, self._entries[key])])

    def _merged(self, target: str, weight: Readable, parts: Mapping[str, FileTensor]) -> "_Merged":
        arrays = {part: tensor.read(0, tensor.rows) for part, tensor in parts.items()}
        # A token table is indexed by its inputs, so its update is the transpose of a linear layer's.
        if "embedding_A" in arrays:
            left, right = arrays["embedding_A"].T, arrays["embedding_B"].T
        else:
            left, right = arrays["B"], arrays["A"]
        rank, alpha = self._setting(target, "r", "rank_pattern"), self._setting(target, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return _Merged(weight, left * scale, right, arrays.get("magnitude_vector"))

    def _check_parts(self, target: str, parts: Mapping[str, str], shape: tuple[int, ...]) -> None:
        wanted: dict[str, tuple[float, ...]] = {"whole": shape} if "whole" in parts else {}
        if parts.keys() != wanted.keys():
            rank, dora = self._setting(target, "r", "rank_pattern"), self._config.get("use_dora")
            self._setting(target, "lora_alpha", "alpha_pattern")
            if len(shape) != 2 or (dora and "embedding_A" in parts):
                method = "use_dora" if dora else "LoRA"
                raise Unsupported(f"{self._name} has {method} on {target}; pyweb merges that only into linear layers")
            if "embedding_A" in parts:
                wanted |= {"embedding_A": (rank, shape[0]), "embedding_B": (shape[1], rank)}
            else:
                wanted |= {"A": (rank, shape[1]), "B": (shape[0], rank)}
                if dora:
                    wanted["magnitude_vector"] = shape[:1]
        if (found := {part: self._entries[key].shape for part, key in parts.items()}) != wanted:
            raise self._misfit(f"for {target} it has the shapes {found}, and the two configs imply {wanted}")
        for key in parts.values():
            check_type(self.repository, key, self._entries[key])

    def _target(self, tensor: str) -> str | None:
        """The adapter's name for one of the model's tensors, if it changes that."""
        return next((name for name in spellings(tensor) if name in self._changes), None)

    def _patterns(self, name: str) -> list[tuple[re.Pattern[str], Any]]:
        """Compiles the patterns once. EVA writes one for each module, which is more than `re`'s own cache holds."""
        patterns = self._config.get(name) or {}
        with suppress(re.error, OverflowError):
            if isinstance(patterns, dict):
                if len(patterns) > _MAX_PATTERNS or not all(map(_is_quick, patterns)):
                    raise Unsupported(
                        f"{self._name} has over {_MAX_PATTERNS:,} patterns in its {name}, or one that could take too "
                        "long to match; name the modules more plainly"
                    )
                return [(re.compile(rf"(.*\.)?({pattern})"), value) for pattern, value in patterns.items()]
        raise damaged(f"{self._name}/{ADAPTER_CONFIG}", f"its {name} does not map regular expressions to numbers")

    def _setting(self, target: str, name: str, exceptions: str) -> float:
        """A module's rank or alpha: that of the first pattern that matches the end of its name, or the general one."""
        module, where = target.removesuffix(".weight"), f"{self._name}/{ADAPTER_CONFIG}"
        matches = (value for pattern, value in self._exceptions[exceptions] if pattern.fullmatch(module))
        value: float = next(matches, self._config.get(name, 8))
        if not is_positive(value):
            raise damaged(where, f"its {name} for {module} is not a number above zero")
        return value

    def _misfit(self, problem: str) -> LoadError:
        return LoadError(f"the adapter {self._name} does not fit: {problem}; name the model that it was trained on")


@dataclass(frozen=True)
class _Merged:
    """`weight + left @ right`. DoRA then gives each row the length in `magnitudes`."""

    weight: Readable
    left: Floats
    right: Floats
    magnitudes: Floats | None

    def read(self, start: int, stop: int) -> Floats:
        with np.errstate(all="ignore"):  # The converter reports what is not finite.
            merged: Floats = self.weight.read(start, stop) + self.left[start:stop] @ self.right
            if self.magnitudes is not None:
                merged *= self.magnitudes.T[start:stop] / np.linalg.norm(merged, axis=1, keepdims=True)
        return merged

    @property
    def size(self) -> int:
        return self.weight.size


def _is_quick(pattern: str) -> bool:
    """Python's `re` backtracks, so a repeated group, or many choices in a row, can take it years."""
    repeats, choices = sum(map(pattern.count, "*+{")), sum(map(pattern.count, "(?"))
    return len(pattern) <= 256 and repeats <= 3 and choices <= 6 and not re.search(r"\)[*+{]", pattern)


def _read_config(adapter: Repository) -> dict[str, Any]:
    if ADAPTER_CONFIG not in adapter.files:
        raise LoadError(f"{adapter.name} has no {ADAPTER_CONFIG}; name an adapter that PEFT saved")
    config = json_object(read_text(adapter, ADAPTER_CONFIG), f"{adapter.name}/{ADAPTER_CONFIG}")
    refused = [name for name, value in config.items() if value and name not in _UNDERSTOOD]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        cause = f"{adapter.name} has {refused[0]!r:.60} set to {config.get(refused[0])!r:.60}, which pyweb does not run"
        raise Unsupported(f"{cause}; merge the adapter with PEFT's `merge_and_unload`, and load the result")
    return config
