"""Plans the pack of a GGUF model, whose tensors have Hugging Face's names and order."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

from pyweb.errors import LoadError, Unsupported
from pyweb.results import Progress, no_progress
from pyweb.weights.convert import WantedTensors
from pyweb.weights.formats import F32, FORMATS
from pyweb.weights.gguf import CONVERTER
from pyweb.weights.gguf.config import ARCHITECTURES, ROPE_TENSORS, architecture, model_config
from pyweb.weights.gguf.reader import Header, TensorInfo, read_header
from pyweb.weights.gguf.tensors import layouts
from pyweb.weights.gguf.vocabulary import GgufVocabulary, pre_tokenizer
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.pack import TOKENIZER
from pyweb.weights.parsing import damaged, is_positive
from pyweb.weights.plan import FileTensor, Plan
from pyweb.weights.repository import Repository, gguf_listing, gguf_parts

_ENCODED_AT_ONCE = 100
_LABELS = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8", 8: "q5_0", 9: "q5_1", 10: "q2_k", 11: "q3_k_s"}
_LABELS |= {12: "q3_k_m", 13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k"}
_LABELS |= {21: "q2_k_s", 25: "iq4_nl", 30: "iq4_xs", 32: "bf16"}
"""The values of `general.file_type` whose tensors pyweb reads."""


class GgufConversion:
    """Converts a GGUF model. The constructor reads only headers, so it refuses a model before the download."""

    converter = CONVERTER

    def __init__(self, repository: Repository, file: str, name: str, wanted_tensors: WantedTensors) -> None:
        self._repository, self._name = repository, name
        if file not in repository.files:
            files = gguf_listing(repository) or "none"
            raise LoadError(f"{repository.name} has no file {file}; name one of its GGUF files: {files}")
        self._headers = {part: _read_header(repository, part) for part in gguf_parts(file)}
        self._metadata = next(iter(self._headers.values())).metadata
        self._architecture = architecture(self._metadata)
        self._entries = self._joined_entries()
        self._config = model_config(self._metadata, self._entries, {})
        own = ARCHITECTURES[self._architecture]
        self._rope_tensors = [name for name in ROPE_TENSORS if name in own.reads and name in self._entries]
        self._specs = wanted_tensors(self._config)
        self._layouts = layouts(self._architecture, self._config, self._specs, self._entries)
        self._check_tensors()
        pre_tokenizer(self._metadata)  # Refuses an unsupported tokenizer.
        self.quant = self._label()
        self.revision = repository.revision

    def plan(self, progress: Progress = no_progress) -> Plan:
        """Checks the vocabulary, and then fetches the weights where that is a step of its own."""
        files = dict(self._tokenizer_files)
        self._repository.fetch(list(self._headers), progress)
        files["config.json"] = _json(self._whole_config())
        tensors, sources = {}, {}
        for name, layout in self._layouts.items():
            spec, kind = self._specs[name], self._entries[layout.name].kind
            tensors[name] = tensor = StoredTensor(spec.shape, F32 if spec.role == "vector" else FORMATS[kind.format])
            source = self._stored(layout.name, tensor.rows, tensor.cols)
            if spec.role == "vector":
                sources[name] = replace(source, adjust=layout.vector)
            else:
                sources[name] = replace(source, verbatim=True, order=layout.stored_rows)
        return Plan(self._name, self.quant, files, tensors, sources)

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        vocabulary = GgufVocabulary(self._metadata, self._config["vocab_size"])
        return {
            TOKENIZER: _json(vocabulary.tokenizer()),
            "tokenizer_config.json": _json(vocabulary.tokenizer_config()),
            "generation_config.json": _json(vocabulary.generation_config()),
        }

    def _stored(self, name: str, rows: int, cols: int) -> FileTensor:
        file = next(part for part, header in self._headers.items() if name in header.tensors)
        entry = self._entries[name]
        return FileTensor(self._repository, [(file, entry.start)], entry.kind, rows, cols)

    def _whole_config(self) -> dict[str, Any]:
        """The config with its RoPE factors, which are not in the header."""
        stored = {name: self._stored(name, 1, *self._entries[name].shape) for name in self._rope_tensors}
        factors = {name: tensor.read(0, 1)[0].tolist() for name, tensor in stored.items()}
        for name, values in factors.items():
            if not all(map(is_positive, values)):
                raise damaged(self._metadata.where, f"its {name} are not all above zero")
        return model_config(self._metadata, self._entries, factors)

    def _joined_entries(self) -> dict[str, TensorInfo]:
        if (count := self._metadata.whole("split.count", 0) or 1) != len(self._headers):
            raise LoadError(
                f"{self._metadata.where} belongs to a model in {count} parts, which its name does not show; "
                f"name the parts as llama.cpp does, from NAME-00001-of-{count:05}.gguf on"
            )
        entries = {name: entry for header in self._headers.values() for name, entry in header.tensors.items()}
        if len(entries) != sum(len(header.tensors) for header in self._headers.values()):
            raise damaged(self._metadata.where, "two of its parts hold the same tensor")
        return entries

    def _check_tensors(self) -> None:
        """Missing, misshapen and extra tensors are errors."""
        where, shapes = self._metadata.where, {layout.name: layout.shape for layout in self._layouts.values()}
        rotated = self._metadata.under(self._architecture).size("rope.dimension_count", self._config["head_dim"])
        shapes |= dict.fromkeys(self._rope_tensors, (rotated // 2,))
        for stored, shape in shapes.items():
            if stored not in self._entries:
                raise damaged(where, f"it lacks the tensor {stored}")
            if (found := self._entries[stored].shape) != shape:
                raise damaged(where, f"its {stored} has the shape {list(found)}, and its settings imply {list(shape)}")
        # Layers past the model's own are those that predict further tokens, for llama.cpp's drafts.
        spare = range(self._config["num_hidden_layers"], self._metadata.under(self._architecture).size("block_count"))
        unused = re.compile("|".join([ARCHITECTURES[self._architecture].unused, *(rf"blk\.{i}\..*" for i in spare)]))
        if extra := [stored for stored in self._entries if stored not in shapes and not unused.fullmatch(stored)]:
            cause = f"{where} has the tensor {extra[0]!r:.60}, which pyweb's {self._architecture} models lack"
            raise Unsupported(f"{cause}; use the plain model")

    def _label(self) -> str:
        """The quantization's name, such as q4_k_m: `general.file_type`, or else the type of most of the weights."""
        weights: Counter[str] = Counter()
        for entry in self._entries.values():
            weights[entry.kind.format] += math.prod(entry.shape)
        return _LABELS.get(self._metadata.whole("general.file_type", -1)) or weights.most_common(1)[0][0]


def _read_header(repository: Repository, file: str) -> Header:
    if file not in repository.files:
        raise LoadError(f"{repository.name} lacks {file}, which is one of the model's parts; download all of them")
    with repository.stream(file) as (size, chunks):
        return read_header(chunks, size, f"{repository.name}/{file}")


def _json(value: object) -> bytes:
    """Encodes long lists in pieces, to save memory: one emoji makes a whole Python string take 4 bytes a character."""
    if isinstance(value, dict) and len(value) <= _ENCODED_AT_ONCE:
        return b"{%b}" % b",".join(b"%b:%b" % (_json(key), _json(item)) for key, item in value.items())
    if isinstance(value, list) and len(value) > _ENCODED_AT_ONCE:
        starts = range(0, len(value), _ENCODED_AT_ONCE)
        return b"[%b]" % b",".join(_json(value[start : start + _ENCODED_AT_ONCE])[1:-1] for start in starts)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
