"""Plans the pack of a safetensors checkpoint."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, Protocol, Self

from pyweb.errors import LoadError, Unsupported
from pyweb.results import Progress, no_progress
from pyweb.weights.checkpoint import HEAD, TABLE, MissingTensor, are_equal, find_tensors, weight_files
from pyweb.weights.formats import F16, F32, FORMATS, GROUP, Q4TP, Q8, Format, TensorSpec
from pyweb.weights.lora import Adapter
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.pack import SETTINGS, TOKENIZER, read_image_processor
from pyweb.weights.parsing import json_object
from pyweb.weights.plan import Calibrator, Plan, Readable
from pyweb.weights.pooling import POOLING_FILES, Pooling, architecture, read_pooling
from pyweb.weights.repository import DENSE_WEIGHTS, Repository, read_text
from pyweb.weights.tokenizer_files import ADDED_TOKENS, reconciled_tokenizer

CONVERTER_VERSION = 2
"""Part of the cache's key. Raise it when the same checkpoint would give a different pack."""
TEXT_FILES = (*SETTINGS, TOKENIZER, ADDED_TOKENS)
_OTHER_TASK = re.compile("For(SequenceClassification|TokenClassification|QuestionAnswering)$")
_WITH_TOKENIZER_CONFIG = ("special_tokens_map.json", ADDED_TOKENS, "chat_template.jinja", "chat_template.json")
"""The files that would overrule a `tokenizer_config.json` that they were not saved with."""


class WantedTensors(Protocol):
    def __call__(
        self, settings: Mapping[str, Any], pooling: Pooling | None = None, processor: Mapping[str, Any] | None = None
    ) -> Mapping[str, TensorSpec]:
        """The tensors that a model with this config, and this image processor, needs. An unsupported family raises."""


Calibrate = Callable[[dict[str, Any], bytes], Calibrator]
"""Makes a calibrator from the config and tokenizer.json, or raises if the model cannot be calibrated."""


def automatic_quant(parameters: int) -> str:
    return Q8.name if parameters < 1_000_000_000 else Q4TP.name


def choose_format(spec: TensorSpec, quant: str) -> Format:
    if spec.role == "vector":
        return F32
    if math.prod(spec.shape[1:]) % GROUP:
        return F16
    return Q8 if spec.role == "table" and quant == Q4TP.name else FORMATS[quant]


def stored_as(spec: TensorSpec, quant: str) -> StoredTensor:
    """A vision tower is small beside its decoder, and 4 bits would hurt it more."""
    quant = Q8.name if spec.on_demand and quant == Q4TP.name else quant
    return StoredTensor(spec.shape, choose_format(spec, quant), spec.on_demand)


class Conversion:
    """Converts a checkpoint. The constructor refuses what it can before any weights are downloaded."""

    def __init__(
        self,
        repository: Repository,
        quant: str,
        wanted_tensors: WantedTensors,
        adapter: Repository | None = None,
        downloads: bool = True,
    ) -> None:
        self._repository, self._name = repository, (adapter or repository).name
        self._calibrator: Calibrator | None = None
        if "config.json" not in repository.files:
            raise LoadError(f"{repository.name} has no config.json or pack manifest; name a checkpoint or a pack")
        self._adapter = Adapter(adapter) if adapter else None
        self._files = _read_settings(repository, adapter)
        self._config = json_object(self._files["config.json"], f"{repository.name}/config.json")
        pooling = read_pooling(self._files, self._name)
        self._wanted = partial(wanted_tensors, pooling=pooling)
        specs = self._wanted(self._config)
        if not pooling and _OTHER_TASK.search(task := architecture(self._config)):
            raise Unsupported(f"{repository.name} is a {task!r:.80}, whose head pyweb does not run; use another model")
        for home, shapes in self._shapes_by_home().items():
            weight_files(home, shapes)
        if TOKENIZER not in self._files:
            raise Unsupported(f"{repository.name} has no {TOKENIZER}; write one with Transformers' `save_pretrained`")
        parameters = sum(math.prod(spec.shape) for spec in specs.values())
        self.quant = automatic_quant(parameters) if quant == "auto" else quant
        self.revision = repository.revision
        self.converter = f"v{CONVERTER_VERSION}"
        if not pooling and "vision_config" in self._config:
            self._add_vision_tower(downloads)
        if self._adapter:
            self._adapter.check(self._shapes(), _shapes_of(self._wanted(self._adapted())))
            self.revision += self._adapter.repository.revision
        if tokenizer := reconciled_tokenizer(self._files, self._config.get("model_type"), self._name):
            self._files[TOKENIZER] = tokenizer
            self.revision += sha256(tokenizer).hexdigest()

    @property
    def tokenizer(self) -> bytes:
        return self._files[TOKENIZER]

    def calibrated(self, calibrate: Calibrate) -> Self:
        self.quant = Q4TP.name
        self._calibrator = calibrate(self._adapted(), self.tokenizer)
        return self

    def plan(self, progress: Progress = no_progress, compare_head: bool = True) -> Plan:
        """Checks the headers, and then fetches the weights where that is a step of its own.

        Without `compare_head` no weight is read, and an output head that is stored is taken to be a tensor of its own.
        """
        published, sources = self._config, self._checked_tensors()
        for home, shapes in self._shapes_by_home().items():
            home.fetch(weight_files(home, shapes), progress)
        sources |= self._untie(progress, compare_head)
        specs = self._wanted(config := self._adapted())
        if self._adapter:
            sources = self._adapter.merge(sources, _shapes_of(specs), progress)
        files = self._files | ({} if config == published else {"config.json": json.dumps(config, indent=2).encode()})
        files = {name: files[name] for name in (*SETTINGS, TOKENIZER) if name in files}
        tensors = {name: stored_as(spec, self.quant) for name, spec in specs.items()}
        return Plan(self._name, self.quant, files, tensors, sources, self._calibrator)

    def _add_vision_tower(self, downloads: bool) -> None:
        """Adds the tower, unless it is missing, unsupported or would take a further download. Text works without it."""
        text_files = weight_files(self._repository, text := self._shapes())
        try:
            wanted = partial(self._wanted, processor=read_image_processor(self._files, self._name))
            shapes = _shapes_of(wanted(self._config))
            if shapes == text or (downloads and weight_files(self._repository, shapes) != text_files):
                return
        except (LoadError, Unsupported):
            return
        with suppress(MissingTensor):  # A fine-tuning tool may have saved only the language model.
            find_tensors(self._repository, shapes)
            self._wanted = wanted

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors to read from the checkpoint."""
        return _shapes_of(self._wanted(self._config))

    def _shapes_by_home(self) -> dict[Repository, dict[str, tuple[int, ...]]]:
        """Where each tensor is read from. Dense modules that were saved with an adapter replace the base's."""
        adapter = self._adapter.repository if self._adapter else self._repository
        homes: dict[Repository, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, shape in self._shapes().items():
            is_replaced = DENSE_WEIGHTS.get(name.partition("/")[0]) in adapter.files
            homes[adapter if is_replaced else self._repository][name] = shape
        return homes

    def _adapted(self) -> dict[str, Any]:
        return self._adapter.adapt(self._config) if self._adapter else self._config

    def _checked_tensors(self) -> dict[str, Readable]:
        """The checks that are too slow to repeat for a cached pack. None needs more than the weights' headers."""
        for name, data in self._files.items():
            if name.endswith(".json") and name not in (*POOLING_FILES, TOKENIZER):
                json_object(data, f"{self._name}/{name}")
        try:
            found = [find_tensors(home, shapes) for home, shapes in self._shapes_by_home().items()]
        except MissingTensor as error:
            if "text_config" not in self._config or error.tensor != next(iter(self._shapes())):
                raise
            cause = f"{self._repository.name} is a multimodal model of the type {self._config.get('model_type')!r:.60}"
            raise Unsupported(f"{cause}, whose language model pyweb cannot find; use a text model") from None
        return {name: tensor for tensors in found for name, tensor in tensors.items()}

    def _untie(self, progress: Progress, compare: bool) -> Mapping[str, Readable]:
        """As in Transformers, a stored head that differs from the token table overrules a config that ties them."""
        untied = self._config | {"tie_word_embeddings": False}
        specs = self._wanted(untied)
        if HEAD not in specs or HEAD in self._shapes():
            return {}
        shapes = dict.fromkeys((TABLE, HEAD), specs[TABLE].shape)
        try:
            table, head = find_tensors(self._repository, shapes).values()
        except MissingTensor:
            return {}
        self._repository.fetch(weight_files(self._repository, shapes), progress)
        if compare and are_equal(table, head):
            return {}
        self._config = untied
        return {HEAD: head}


def _shapes_of(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in specs.items()}


def _read_settings(repository: Repository, adapter: Repository | None) -> dict[str, bytes]:
    """The checkpoint's text files, as UTF-8 with no byte-order mark, since the tokenizer reads nothing else.

    Fine-tuning tools save the tokenizer and the chat template with an adapter, and those replace the base's.
    """
    homes = {name: repository for name in TEXT_FILES if name in repository.files}
    if adapter:
        if "tokenizer_config.json" in adapter.files:
            homes = {name: home for name, home in homes.items() if name not in _WITH_TOKENIZER_CONFIG}
        homes |= {name: adapter for name in TEXT_FILES if name in adapter.files and name != "config.json"}
    return {name: read_text(home, name).encode() for name, home in homes.items()}
