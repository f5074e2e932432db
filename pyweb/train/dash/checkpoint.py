"""Saves a fit after each layer, in a hidden file beside the pack, so that an interrupted fit can resume."""

import logging
import os
import zipfile
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyweb.train.dash.teacher import Recall
from pyweb.weights.atomic import beside
from pyweb.weights.formats import Floats

_LOG = logging.getLogger("pyweb")


@dataclass
class State:
    """A fit after `blocks` transformer blocks. `streams` is the residual stream there, `[windows, tokens, hidden]`."""

    streams: Floats
    blocks: int = 0
    tensors: dict[str, Floats] = field(default_factory=dict)
    recalls: dict[str, Recall] = field(default_factory=dict)


class Checkpoint:
    """A fit's saved state. `key` hashes all that the result depends on, and a file with another key is ignored."""

    def __init__(self, pack: Path, key: str) -> None:
        self._path, self._draft, self._key = beside(pack, "fitting"), beside(pack, "fitting-draft"), key

    def load(self) -> State | None:
        try:
            with self._path.open("rb") as file, np.load(file) as saved:
                if saved["key"] != self._key:
                    _LOG.warning("A saved fit had another text, model or method, so this starts from the beginning.")
                    return None
                tensors = {str(name): saved[name] for name in saved["tensors"]}
                shares = zip(saved["layers"].tolist(), saved["captures"].tolist(), strict=True)
                recalls = {layer: Recall(*each) for layer, each in shares}
                return State(saved["streams"], int(saved["blocks"]), tensors, recalls)
        except FileNotFoundError:
            return None
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            _LOG.warning(f"{self._path} is damaged, so the fit starts from the beginning.")
            return None

    def save(self, state: State) -> None:
        fields: dict[str, Any] = {
            "key": self._key,
            "streams": state.streams,
            "blocks": state.blocks,
            "tensors": [*state.tensors],
            "layers": [*state.recalls],
            "captures": [*map(astuple, state.recalls.values())],
            **state.tensors,
        }
        try:
            with self._draft.open("wb") as file:
                np.savez(file, **fields)
                file.flush()
                os.fsync(file.fileno())
            self._draft.replace(self._path)
        finally:
            self._draft.unlink(missing_ok=True)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
