"""The tokens that a model's caches hold, and how much of them the next prompt can use."""

from collections.abc import Sequence

from pyweb.models import Blueprint
from pyweb.nn.graph import Tensor, Workspace
from pyweb.nn.ops import DeltaState

_CHECKPOINTS = 4


class PrefixCache:
    """A KV cache can be cut anywhere. A recurrent state can only go on from where it is, or from a copy of it."""

    def __init__(self, workspace: Workspace, blueprint: Blueprint) -> None:
        self.tokens: list[int] = []
        self.absorbed = 0
        """How many tokens the recurrent states have seen: more than `tokens` after steps that overshot a stop."""
        self._workspace = workspace
        self._states = [cache.tensor for cache in blueprint.caches if isinstance(cache, DeltaState)]
        self._checkpoints: dict[int, list[Tensor]] = {}
        self._spare: list[list[Tensor]] = []

    @property
    def recurrent(self) -> bool:
        return bool(self._states)

    def reusable(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens need no prefill. The last one is always run again, for its logits."""
        most = min(len(prompt) - 1, len(self.tokens))
        shared = next((i for i in range(most) if prompt[i] != self.tokens[i]), most)
        if not self.recurrent or shared == self.absorbed:
            return shared
        return max((length for length in self._checkpoints if length <= shared), default=0)

    def rewind(self, length: int) -> None:
        """Keeps only the first `length` tokens, which must be 0 or a result of `reusable`."""
        if self.recurrent and 0 < length != self.absorbed:
            self._copy(self._checkpoints[length], self._states)
        self._spare += [self._checkpoints.pop(later) for later in [*self._checkpoints] if later > length]
        del self.tokens[length:]
        self.absorbed = length

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.absorbed = len(self.tokens)

    def worth_keeping(self, boundaries: Sequence[int], prompt_length: int) -> list[int]:
        """Where to checkpoint a recurrent state: after the first message, which chats share, and the last two."""
        if not self.recurrent:
            return []
        inside = [end for end in boundaries if end < prompt_length] or [prompt_length - 1]
        return sorted(end for end in {inside[0], *inside[-2:]} if end > len(self.tokens))

    def keep(self) -> None:
        """Checkpoints the recurrent states. When there are too many checkpoints, the second shortest is dropped."""
        if len(self._checkpoints) == _CHECKPOINTS:
            self._spare.append(self._checkpoints.pop(sorted(self._checkpoints)[1]))
        copies = self._spare.pop() if self._spare else [self._workspace.allocate(Tensor(s.shape)) for s in self._states]
        self._copy(self._states, copies)
        self._checkpoints[self.absorbed] = copies

    def _copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._workspace.device.copy(source.buffer, target.buffer, source.nbytes)
