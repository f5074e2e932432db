"""Hands out the pages of the caches, and shares them between sequences that begin alike. It knows no device.

A page whose tokens are known is listed in the prefix cache, under a hash of all the tokens before it. When no sequence
holds it any longer it stays there, idle, until its pool needs room. A prefix that ends inside a page is reused through
a copy of that page. A recurrent state can only go on from where it is, so its pages are snapshots at exact positions.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pyweb.nn.graph import ceil_div
from pyweb.nn.step import PAGE

_IDLE_SNAPSHOTS = 8
"""A snapshot takes tens of megabytes, so once this many are idle, their pool evicts one in place of growing."""


@dataclass(eq=False)
class Page:
    id: int
    holders: int = 1
    parent: bytes | None = None
    """The hash that it is listed under, if it is in the prefix cache."""
    tokens: list[int] = field(default_factory=list)


class Copy(NamedTuple):
    pool: str
    source: int
    target: int


class BlockTable:
    """The pages that one sequence holds, by pool and by their index in the sequence."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        """What the prefix cache knows each position by: a token's id, or the far longer key of an image."""
        self.pages: dict[str, dict[int, Page]] = {}
        self.reserved = 0
        """How many pages the sequence has been given, counting those of a sliding window that were released again."""
        self.listed = 0
        """How many of its first pages have been offered to the prefix cache."""
        self.unmapped: set[int] = set()
        """The indices whose pages the device's page table lacks."""
        self._hashes = [b""]

    def parent(self, index: int) -> bytes:
        """The hash of all the tokens before page `index`."""
        while len(self._hashes) <= index:
            tokens = repr(self.page_tokens(len(self._hashes) - 1)).encode()
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        return self._hashes[index]

    def page_tokens(self, index: int, stop: int | None = None) -> list[int]:
        """The tokens of page `index`, as far as position `stop`."""
        return self.tokens[index * PAGE : (index + 1) * PAGE if stop is None else min((index + 1) * PAGE, stop)]


class Pool:
    """Up to `limit` pages. `grow` is called to make room on the device for more of them."""

    def __init__(self, name: str, limit: int, grow: Callable[[str, int], None], window: int | None = None) -> None:
        self.name, self.limit, self.window, self._grow = name, limit, window, grow
        self.snapshots = name == "state"
        """Whether a page serves only its exact tokens, and no shorter prefix of them."""
        self.capacity = self.held = self.evictions = 0
        self.listed: dict[bytes, list[Page]] = {}
        self.idle: dict[Page, None] = {}
        """The cached pages that no sequence holds, least recently used first."""
        self.free: list[int] = []

    @property
    def available(self) -> int:
        return self.limit - self.held

    def allocate(self, count: int) -> list[Page]:
        """The caller has checked that `count` pages are `available`. The pool grows to its limit before it evicts."""
        assert count <= self.available
        evictable = max(len(self.idle) - _IDLE_SNAPSHOTS + 1, 0) if self.snapshots else 0
        missing = count - len(self.free) - evictable
        if missing > 0 and self.capacity < self.limit:
            capacity = min(self.capacity + max(missing, self.capacity // 4, 1 if self.snapshots else 4), self.limit)
            self._grow(self.name, capacity)
            self.free[:0] = reversed(range(self.capacity, capacity))
            self.capacity = capacity
        while len(self.free) < count:
            self.unlist(next(iter(self.idle)))
            self.evictions += 1
        self.held += count
        return [Page(self.free.pop()) for _ in range(count)]

    def hold(self, page: Page) -> Page:
        if page.holders == 0:
            del self.idle[page]
            self.held += 1
        page.holders += 1
        return page

    def release(self, page: Page, keep: bool = True) -> None:
        page.holders -= 1
        if page.holders == 0:
            self.held -= 1
            self.idle[page] = None
            if page.parent is None or not keep:
                self.unlist(page)

    def enlist(self, page: Page, parent: bytes, tokens: list[int]) -> None:
        """Puts a page in the prefix cache, unless another page there serves as well."""
        for other in [*self.listed.get(parent, ())]:
            shared = common_length(other.tokens, tokens)
            if other.tokens == tokens or (shared == len(tokens) and not self.snapshots):
                return
            if shared == len(other.tokens) and not self.snapshots:
                self.unlist(other)
        page.parent, page.tokens = parent, tokens
        self.listed.setdefault(parent, []).append(page)

    def unlist(self, page: Page) -> None:
        if page.parent is not None:
            self.listed[page.parent].remove(page)
            if not self.listed[page.parent]:
                del self.listed[page.parent]
            page.parent = None
        if page.holders == 0:
            del self.idle[page]
            self.free.append(page.id)

    def first_needed(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to."""
        return max(position + 1 - self.window, 0) // PAGE if self.window else 0


class Hit(NamedTuple):
    """A prefix that the cache holds, and its pages."""

    length: int
    pages: dict[str, dict[int, Page]]


class BlockManager:
    def __init__(self, pools: Iterable[Pool]) -> None:
        self.pools = {pool.name: pool for pool in pools}
        self.copies: list[Copy] = []
        """The device must make these, in order, before it runs another step."""
        self._paged = [pool for pool in self.pools.values() if not pool.snapshots]
        self.states = self.pools.get("state")

    @property
    def evictions(self) -> int:
        """How many pages have left the prefix cache to make room."""
        return sum(pool.evictions for pool in self.pools.values())

    def match(self, table: BlockTable, most: int) -> Hit:
        """The longest prefix, of at most `most` tokens, for which every pool has what the next token needs."""
        # A hit's last page may have to be copied, so each pool must have one page left over.
        most = min([most, *((pool.limit - 1) * PAGE for pool in self._paged)])
        most = 0 if self.states and self.states.limit < 2 else most
        found: dict[str, list[tuple[int, Page | None]]] = {pool.name: [] for pool in self._paged}
        snapshots: dict[int, Page] = {}
        lengths = []
        for index in range(ceil_div(most, PAGE)):
            parent, tokens = table.parent(index), table.page_tokens(index, most)
            for pool in self._paged:
                offers = ((common_length(page.tokens, tokens), page) for page in pool.listed.get(parent, ()))
                found[pool.name].append(max(offers, key=lambda offer: offer[0], default=(0, None)))
            for page in self.states.listed.get(parent, ()) if self.states else ():
                if page.tokens == tokens[: len(page.tokens)]:
                    snapshots[index * PAGE + len(page.tokens)] = page
            lengths.append(index * PAGE + min((each[index][0] for each in found.values()), default=0))
            if "full" in found and found["full"][index][0] < PAGE:
                break

        for length in sorted(snapshots if self.states else lengths, reverse=True):
            needed = {pool.name: range(pool.first_needed(length), ceil_div(length, PAGE)) for pool in self._paged}
            if all(found[name][i][0] >= min(PAGE, length - i * PAGE) for name in needed for i in needed[name]):
                pages = {name: {i: best for i in needed[name] if (best := found[name][i][1])} for name in needed}
                if self.states:
                    # The earliest snapshot, after the system prompt, serves other chats, so it counts as used too.
                    self.states.release(self.states.hold(snapshots[min(snapshots)]))
                    pages["state"] = {0: snapshots[length]}
                return Hit(length, pages)
        return Hit(0, {name: {} for name in self.pools})

    def can_admit(self, hit: Hit, length: int, promised: int) -> bool:
        """Whether `length` tokens fit, besides the `promised` pages that running sequences are about to need."""
        for pool in self._paged:
            shared = sum(page.holders > 0 and (i + 1) * PAGE <= hit.length for i, page in hit.pages[pool.name].items())
            if ceil_div(length, PAGE) + 1 - shared + promised > pool.available:
                return False
        return self.states is None or self.states.available >= 2

    def admit(self, table: BlockTable, hit: Hit) -> None:
        """Gives a sequence the pages of its hit: shared where they are whole, and otherwise copies."""
        table.pages = {
            name: {i: self.pools[name].hold(page) for i, page in pages.items()} for name, pages in hit.pages.items()
        }
        table.reserved, table.listed = ceil_div(hit.length, PAGE), hit.length // PAGE
        table.unmapped = {0, *range(table.reserved)}
        for pool in self._paged if hit.length % PAGE else ():
            self._make_private(table, pool, table.listed)
        if self.states and hit.length:
            self._make_private(table, self.states, 0)
        elif self.states:
            (table.pages["state"][0],) = self.states.allocate(1)

    def reserve(self, table: BlockTable, length: int) -> bool:
        """Gives a sequence pages for its first `length` tokens, or returns False if a pool is full."""
        indices = range(table.reserved, ceil_div(length, PAGE))
        if not indices:
            return True
        if any(pool.available < len(indices) for pool in self._paged):
            return False
        for pool in self._paged:
            table.pages[pool.name].update(zip(indices, pool.allocate(len(indices)), strict=True))
        table.reserved = indices.stop
        table.unmapped.update(indices)
        return True

    def publish(self, table: BlockTable, computed: int, partial: bool = False) -> None:
        """Lists the pages that its first `computed` tokens fill, and with `partial` the one that they end in."""
        while (table.listed + 1) * PAGE <= computed:
            self._enlist(table, table.listed, computed)
            table.listed += 1
        if partial and computed > table.listed * PAGE:
            self._enlist(table, table.listed, computed)

    def snapshot(self, table: BlockTable, computed: int) -> None:
        """Lists a copy of its recurrent state, which has seen `computed` tokens, if there is room for one."""
        if self.states and self.states.available:
            (page,) = self.states.allocate(1)
            self.copies.append(Copy("state", table.pages["state"][0].id, page.id))
            self._enlist_state(table, page, computed)
            self.states.release(page)

    def trim(self, table: BlockTable, position: int, checkpoints: Collection[int]) -> None:
        """Releases the sliding-window pages that no token from `position` on attends to.

        Only those that a prompt would need to go on from one of the `checkpoints` stay in the prefix cache.
        """
        if pool := self.pools.get("window"):
            pages = table.pages["window"]
            while pages and (index := next(iter(pages))) < pool.first_needed(position):
                keep = any(pool.first_needed(end) <= index < ceil_div(end, PAGE) for end in checkpoints)
                pool.release(pages.pop(index), keep)

    def release(self, table: BlockTable, computed: int, state_is_exact: bool) -> None:
        """Takes back a sequence's pages, and leaves its first `computed` tokens in the prefix cache."""
        self.publish(table, computed, partial=True)
        if self.states and computed and state_is_exact:
            self._enlist_state(table, table.pages["state"][0], computed)
        for name, pages in table.pages.items():
            for page in reversed(pages.values()):  # so that a prefix is evicted from its end
                self.pools[name].release(page)
        table.pages = {}

    def clear(self) -> None:
        """Forgets every page. The sequences that held any must not release them."""
        self.copies.clear()
        for pool in self.pools.values():
            pool.held, pool.listed, pool.idle, pool.free = 0, {}, {}, [*reversed(range(pool.capacity))]

    def _make_private(self, table: BlockTable, pool: Pool, index: int) -> None:
        shared, (own,) = table.pages[pool.name][index], pool.allocate(1)
        self.copies.append(Copy(pool.name, shared.id, own.id))
        table.pages[pool.name][index] = own
        pool.release(shared)

    def _enlist(self, table: BlockTable, index: int, computed: int) -> None:
        for pool in self._paged:
            pool.enlist(table.pages[pool.name][index], table.parent(index), table.page_tokens(index, computed))

    def _enlist_state(self, table: BlockTable, page: Page, computed: int) -> None:
        index = (computed - 1) // PAGE
        self.pools["state"].enlist(page, table.parent(index), table.page_tokens(index, computed))


def common_length(first: list[int], second: list[int]) -> int:
    """The length of the prefix that two lists of tokens share."""
    most = min(len(first), len(second))
    if most == 0 or first[0] != second[0]:
        return 0
    return most if first[:most] == second[:most] else next(i for i in range(most) if first[i] != second[i])
