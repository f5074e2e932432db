"""Turns a GGUF model into a pack, whose tensors have Hugging Face's names and order."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import LlamaFileType

from pyweb.errors import LoadError, Unsupported
from pyweb.results import Progress
from pyweb.weights.atomic import keep_only
from pyweb.weights.checkpoint import read_array
from pyweb.weights.convert import WantedTensors
from pyweb.weights.formats import F32, FORMATS, Floats, Planes
from pyweb.weights.gguf import CONVERTER
from pyweb.weights.gguf.blocks import Bytes, repack
from pyweb.weights.gguf.config import ARCHITECTURES, ROPE_TENSORS, architecture, model_config
from pyweb.weights.gguf.reader import Header, TensorInfo, read_header
from pyweb.weights.gguf.tensors import Layout, layouts
from pyweb.weights.gguf.vocabulary import GgufVocabulary, pre_tokenizer
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.pack import TOKENIZER
from pyweb.weights.parsing import damaged, is_positive
from pyweb.weights.repository import Repository, gguf_listing, gguf_parts
from pyweb.weights.writer import PackWriter

BLOCK_BYTES = 1 << 20
"""How many bytes are repacked at a time: few enough to stay in a core's cache."""
_AS_STORED = Layout("", ())
_LABELS = {kind.value: kind.name.partition("_")[2].lower().replace("q8_0", "q8") for kind in LlamaFileType}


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

    def write(self, folder: Path, progress: Progress) -> None:
        keep_only(folder, ())
        writer = PackWriter(folder)
        vocabulary = GgufVocabulary(self._metadata, self._config["vocab_size"])
        _add_json(writer, TOKENIZER, vocabulary.tokenizer())
        _add_json(writer, "tokenizer_config.json", vocabulary.tokenizer_config())
        _add_json(writer, "generation_config.json", vocabulary.generation_config())
        originals = self._repository.fetch(list(self._headers), progress)
        paths = {name: originals / part for part, header in self._headers.items() for name in header.tensors}
        _add_json(writer, "config.json", self._whole_config(paths))

        done, total = 0, sum(self._entries[name].size for name in {layout.name for layout in self._layouts.values()})
        for name, layout in self._layouts.items():
            progress("convert", done, total)
            source, spec = _GgufTensor(paths[layout.name], self._entries[layout.name], layout), self._specs[name]
            if spec.role == "vector":
                _add_vector(writer, name, StoredTensor(spec.shape, F32), source.vector())
            else:
                writer.add_tensor(name, StoredTensor(spec.shape, FORMATS[source.entry.kind.format]), source.planes)
            done += source.entry.size // (1 if layout.half is None else 2)
        progress("convert", total, total)
        writer.finish(self._name, self.quant)

    def _whole_config(self, paths: Mapping[str, Path]) -> dict[str, Any]:
        """The config with its RoPE factors, which are not in the header."""
        factors = {name: _GgufTensor(paths[name], self._entries[name]).vector().tolist() for name in self._rope_tensors}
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


@dataclass(frozen=True)
class _GgufTensor:
    path: Path
    entry: TensorInfo
    layout: Layout = _AS_STORED

    def planes(self, start: int, stop: int) -> Planes:
        format, rows, cols = FORMATS[self.entry.kind.format], math.prod(self.entry.shape[:-1]), self.entry.shape[-1]
        planes = format.empty(stop - start, cols)
        row_bytes = self.entry.size // rows
        step = max(BLOCK_BYTES // row_bytes, 1)
        for first in range(start, stop, step):
            stored = self.layout.stored_rows(first, min(first + step, stop))
            low, high = int(stored.min()), int(stored.max()) + 1
            blocks = self._read(low * row_bytes, high * row_bytes).reshape(-1, row_bytes)[stored - low]
            for name, plane in repack(format.name, blocks).items():
                planes[name][first - start :][: len(plane)] = plane
        return planes

    def vector(self) -> Floats:
        format = FORMATS[self.entry.kind.format]
        values = format.decode(repack(format.name, self._read(0, self.entry.size)[None]))
        return self.layout.vector(values.ravel())

    def _read(self, start: int, stop: int) -> Bytes:
        return read_array(self.path, "u1", stop - start, self.entry.start + start)


def _read_header(repository: Repository, file: str) -> Header:
    if file not in repository.files:
        raise LoadError(f"{repository.name} lacks {file}, which is one of the model's parts; download all of them")
    with repository.stream(file) as (size, chunks):
        return read_header(chunks, size, f"{repository.name}/{file}")


def _add_vector(writer: PackWriter, name: str, tensor: StoredTensor, values: Floats) -> None:
    rows = values.reshape(tensor.rows, -1).view(np.uint8)
    writer.add_tensor(name, tensor, lambda start, stop: {"values": rows[start:stop]})


def _add_json(writer: PackWriter, name: str, value: object) -> None:
    writer.add_file(name, json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
