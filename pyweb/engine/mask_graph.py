"""Lets steps under a grammar run ahead, by predicting each next mask on the device. It knows no device itself.

The device holds a small graph whose nodes are masks. After sampling a token it follows that token's edge, or keeps its
mask if there is none, which is right inside a string. The host checks each prediction against the grammar matcher,
discards the steps after a wrong one, and adds the edge that was missing. So the graph learns the paths that replies
take through a schema, and no token is ever kept that was sampled under a wrong mask.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pyweb.nn.ops.sampler import MASK_EDGES, MASK_SLOTS, Mask
from pyweb.nn.step import MAX_SEQUENCES


class Edge(NamedTuple):
    target: "Node"
    version: int
    """The first version of the graph that has it."""


@dataclass(eq=False)
class Node:
    slot: int
    """Where the device stores it, or 0 once the graph has been cleared."""
    mask: Mask
    edges: dict[int, Edge] = field(default_factory=dict)
    """By token. An edge never changes, so the host can always tell what the device did."""

    def after(self, token: int, version: int) -> "Node":
        """Where the device goes, if it samples `token` with that version of the graph."""
        edge = self.edges.get(token)
        return edge.target if edge and edge.version <= version else self


class MaskGraph:
    def __init__(self) -> None:
        self.version = 0
        self.changed: set[Node] = set()
        """The device must store these before it samples again."""
        self._nodes: dict[Hashable, Node] = {}

    def node(self, state: Hashable, mask: Mask) -> Node:
        """The node for a state of a grammar matcher, whose mask this is."""
        if (key := (state, mask)) not in self._nodes:
            self._nodes[key] = Node(1 + len(self._nodes), mask)  # Slot 0 allows every token.
            self.changed.add(self._nodes[key])
        return self._nodes[key]

    def learn(self, source: Node, token: int, target: Node) -> None:
        if source.slot and token not in source.edges and len(source.edges) < MASK_EDGES:
            self.version += 1
            source.edges[token] = Edge(target, self.version)
            self.changed.add(source)

    def make_room(self) -> None:
        """Starts afresh unless every sequence of a step could add a node."""
        if len(self._nodes) + MAX_SEQUENCES >= MASK_SLOTS:
            self.clear()

    def clear(self) -> None:
        for node in self._nodes.values():
            node.slot = 0
        self._nodes.clear()
        self.changed.clear()
