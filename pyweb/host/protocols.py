"""The interfaces that both hosts implement: devices, files and tokenizers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol


class Blob(Protocol):
    """Bytes that may live outside the Python heap: a mapped file, or a JavaScript array."""

    @property
    def size(self) -> int: ...

    @property
    def handle(self) -> Any:
        """The underlying object: a `memoryview` natively, a `Uint8Array` in a browser."""

    def slice(self, start: int, stop: int) -> "Blob":
        """A view, not a copy."""

    def read(self) -> bytes:
        """A copy on the Python heap, so for small things only."""


@dataclass(frozen=True)
class MemoryBlob:
    """A `Blob` over bytes that Python can address."""

    handle: memoryview

    @property
    def size(self) -> int:
        return self.handle.nbytes

    def slice(self, start: int, stop: int) -> "MemoryBlob":
        return MemoryBlob(self.handle[start:stop])

    def read(self) -> bytes:
        return self.handle.tobytes()


class Folder(Protocol):
    """Named files, on a disk or under a URL."""

    @property
    def location(self) -> str: ...

    async def fetch(
        self, name: str, *, sha256: str | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> Blob:
        """The whole file, or a `LoadError` that names it. `on_bytes` is told how many bytes have arrived so far.

        What comes over a network is checked against `sha256`.
        """


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    """Each id's token, spelled as in the vocabulary. An unused id has an empty string."""
    special: frozenset[int]


class TokenizerBinding(Protocol):
    """Hugging Face's tokenizer library, loaded with one `tokenizer.json`."""

    @property
    def size(self) -> int:
        """One more than the largest token id."""

    def encode(self, text: str, *, add_special: bool) -> list[int]: ...

    def encode_batch(self, texts: Sequence[str], *, add_special: bool) -> list[list[int]]: ...

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids of two texts with their special tokens, and the token type of each id."""

    def decode(self, ids: Sequence[int], *, skip_special: bool) -> str: ...

    def token_id(self, token: str) -> int | None: ...

    def vocabulary(self) -> Vocabulary: ...

    def decoder(self) -> dict[str, Any] | None:
        """The `decoder` section of `tokenizer.json`."""

    def added_tokens(self) -> list[tuple[int, str, bool]]:
        """The tokens that are looked for in a text before the rest is cut up: id, text, and whether it is special."""

    def escaping_encoder(self, tokens: Sequence[str], mark: str) -> Callable[[str], list[int]]:
        """An `encode` that adds no special tokens, and that drops `mark` from a text once it has looked for `tokens`.

        So one of these added tokens is ordinary text if it has the mark inside. They are looked for before normalizing.
        """


@dataclass(frozen=True)
class Capabilities:
    """What a device offers. The defaults are WebGPU's: its default limits and no optional feature."""

    adapter: str
    kind: Literal["hardware", "software", "cpu"]
    compiler: Literal["naga", "standard"] = "standard"
    """wgpu-py's naga departs from standard WGSL in how features are enabled."""
    subgroup_size: int = 0
    """The narrowest subgroup that any pipeline may get; 0 without subgroups."""
    matrix_units: bool = False
    """Whether subgroups of one fixed width multiply 16 by 16 matrices of f16 into f32, as Chromium's draft has it."""
    timestamps: bool = False
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    memory_bytes: int | None = None
    """Free memory. Only the `cpu` device knows it, since WebGPU does not tell."""


STORAGE_BUFFERS = 8
WORKGROUPS_PER_DIMENSION = 65_535

# Opaque handles, whose real types depend on the device that made them.
Buffer = Any
Pipeline = Any
Program = Any


@dataclass(frozen=True)
class Dispatch:
    pipeline: Pipeline
    buffers: Sequence[Buffer]
    grid: tuple[int, int, int]


class Device(Protocol):
    """A queue of work: writes, copies, programs and reads take effect in the order of the calls."""

    capabilities: Capabilities
    """What kernels may use. It is narrowed if the GPU fails a check with more."""

    def allocate(self, size: int) -> Buffer:
        """A buffer of zeros."""

    def free(self, buffer: Buffer) -> None: ...

    def write(self, buffer: Buffer, offset: int, data: bytes | Blob) -> None:
        """`offset` is a multiple of 4; `data` is padded with zeros to one."""

    def copy(self, source: Buffer, target: Buffer, size: int) -> None: ...

    async def compile(self, name: str, source: str, writable: Sequence[bool]) -> Pipeline:
        """A compute pipeline whose storage buffer `i` is read-only unless `writable[i]`."""

    def link(self, dispatches: Sequence[Dispatch]) -> Program:
        """Makes the bind groups now, so that running the program makes nothing."""

    def submit(self, programs: Sequence[Program]) -> None: ...

    def read(self, buffer: Buffer, size: int, after: Sequence[Program] = ()) -> Awaitable[bytes]:
        """Submits `after` and the copy of a buffer's first bytes at once, without waiting for either."""

    async def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        """Runs the dispatches, and returns the seconds that each took by the GPU's clock. Needs `timestamps`."""

    def close(self) -> None: ...


SAMPLE_RATE = 16_000
"""Audio is decoded to one channel at this rate, which speech models hear."""


class Undecodable(Exception):
    """A host's decoder refuses some audio. The message is the decoder's reason."""
