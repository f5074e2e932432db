"""A device, a model and a grammar in miniature, on which the scheduler's plans are carried out and checked.

The model's activation at a position is a hash of the token and of everything that it reads from the caches, so one
wrong slot changes all that follows. Pages are a few slots long, so that short sequences meet every edge.
"""

from collections import Counter, deque

from pyweb.engine.block_manager import BlockManager, Pool
from pyweb.engine.scheduler import Scheduler
from pyweb.nn.ops.sampler import REJECTED

PAGE, SEATS, VOCABULARY, END = 8, 6, 32, 0
_MASKS = [bits.to_bytes(4, "little") for bits in (0xFFFF_FFFE, 0x0F0F_0F0E, 0xAAAA_AAAA, 0x00FF_FF01)]


class Matcher:
    """Free text until a certain token, and then a stretch of forced tokens and changing masks, over and over."""

    def __init__(self, script):
        self._script, self._at, self._rounds = script, 0, 0

    _free = property(lambda self: self._script[self._at] == "free")
    finished = property(lambda self: self._rounds == 3)

    state = property(lambda self: self._at)

    @property
    def forced_count(self):
        return next((i for i, kind in enumerate(self._script[self._at :]) if kind != "forced"), 1)

    def mask(self):
        return _MASKS[0 if self._free else 1 + self._at % 3]

    def forced(self):
        return 1 + self._at if self._script[self._at] == "forced" else None

    def push(self, token):
        if not self._free or token in (5, 6):
            rounds, self._at = divmod(self._at + 1, len(self._script))
            self._rounds += rounds


def choose(activation, history, seed, mask):
    """Samples a token. With an odd seed the model mostly repeats itself, so that drafts are often right."""
    if isinstance(mask, int):
        return mask
    noise = hash((activation, seed, len(history))) >> 8
    allowed = [token for token in range(VOCABULARY) if mask is None or mask[token // 8] >> token % 8 & 1]
    if seed % 2 and noise % 7 and len(history) > 2 and history[-3] in allowed:
        return history[-3]
    return allowed[noise // 7 % len(allowed)]


def first_visible(pool, position, window):
    return {"full": 0, "window": max(position + 1 - window, 0), "state": max(position - 1, 0)}[pool]


def activations_alone(tokens, pools, window, known):
    """Extends `known` to an activation for each token, with no pages."""
    for position in range(len(known), len(tokens)):
        known.append(hash((tokens[position], *(tuple(known[first_visible(p, position, window) :]) for p in pools))))
    return known


def tokens_alone(prompt, max_tokens, seed, end_tokens, matcher, pools, window):
    tokens, known = list(prompt), []
    while len(tokens) < len(prompt) + max_tokens:
        token = matcher and matcher.forced()
        if token is None:
            token = choose(
                activations_alone(tokens, pools, window, known)[-1], tokens, seed, matcher and matcher.mask()
            )
        tokens.append(token)
        if matcher:
            matcher.push(token)
        if token in end_tokens or (matcher and matcher.finished):
            break
    return tokens


class Simulation:
    """Drives a scheduler as the engine does. A device runs its queue in order, so each step is run as it is sent."""

    def __init__(self, limits, window=6, chunk_rows=16, batches_in_flight=3):
        self.window, self.batches_in_flight, self.counts = window, batches_in_flight, Counter()
        self.memory = {name: [] for name in limits}
        pools = [Pool(name, most, self._grow, window if name == "window" else None) for name, most in limits.items()]
        self.blocks = BlockManager(pools)
        self.scheduler = Scheduler(self.blocks, chunk_rows, step_cost=lambda rows: 1 + rows / 100)
        self.meanwhile = lambda: None
        """What callers do while the engine waits for a readback."""
        self._page_table, self._history, self._lengths, self._seeds, self._masks = {}, {}, {}, {}, {}
        self._results, self.mask_slots = deque(), {0: (None, {})}
        self._uses = {}
        """For each batch in flight, the pages that it reads or writes, with the sequences that do so."""

    @property
    def busy(self):
        return bool(self.scheduler.waiting or self.scheduler.running)

    def turn(self, steps=4):
        scheduler = self.scheduler
        if prefill := scheduler.plan_prefill():
            self._send(prefill)
        decoding = sum(not batch.prefill for batch in scheduler.in_flight)
        if decoding < self.batches_in_flight and (batch := scheduler.plan_decode(steps)):
            self._send(batch)
        elif scheduler.in_flight:
            self._receive()
        scheduler.retire()
        self.check_pages()

    def run(self):
        for _ in range(5000):
            if not self.busy:
                return
            self.turn()
        raise AssertionError("the scheduler makes no progress")

    def check_pages(self):
        running = self.scheduler.running
        assert len({each.seat for each in running}) == len(running) <= SEATS
        for name, pool in self.blocks.pools.items():
            holders = Counter(page for each in running for page in each.blocks.pages[name].values())
            assert all(page.holders == count for page, count in holders.items())
            assert pool.held == len(holders)
            assert sorted([*(page.id for page in [*holders, *pool.idle]), *pool.free]) == [*range(pool.capacity)]
            listed = {page for pages in pool.listed.values() for page in pages}
            assert pool.idle.keys() <= listed <= {*holders, *pool.idle}
            assert pool.capacity <= pool.limit
        for uses in self._uses.values():
            for sequence, pool, index, page in uses:
                assert sequence.blocks.pages[pool][index].id == page, "a page was taken from a step in flight"

    def _grow(self, pool, pages):
        self.memory[pool] += [[None] * PAGE for _ in range(pages - len(self.memory[pool]))]

    def _send(self, batch):
        while self.blocks.copies:
            pool, source, target = self.blocks.copies.pop(0)
            self.memory[pool][target] = list(self.memory[pool][source])
            self.counts["copies"] += 1
        for sequence, *_ in batch.entries:
            table = sequence.blocks
            for index in table.unmapped:
                for pool, pages in table.pages.items():
                    self._page_table[sequence.seat, pool, index] = pages[index].id if index in pages else None
            table.unmapped.clear()
        self._uses[id(batch)] = set()
        rows = self._prefill(batch) if batch.prefill else self._decode(batch)
        while self.scheduler.awaits_mask(batch):
            assert batch.steps == 1, "the runner cannot wait in a batch of several steps"
            self._receive()
        self._masks |= self.scheduler.begin_sampling(batch)
        while self.scheduler.masks.changed:
            node = self.scheduler.masks.changed.pop()
            self.mask_slots[node.slot] = node.mask, {token: edge.target.slot for token, edge in node.edges.items()}
        results = [self._sample(rows)]
        results += [self._sample(self._decode(batch)) for _ in range(batch.steps - 1)]
        self._results.append(results)
        if batch.prefill:
            self.scheduler.prefill_sent(batch)

    def _receive(self):
        self.meanwhile()
        batch = self.scheduler.in_flight[0]
        self.counts["void entries"] += len(batch.entries) - len([*batch.live()])
        del self._uses[id(batch)]
        self.scheduler.finish(self._results.popleft())
        self.check_pages()

    def _prefill(self, batch):
        assert sum(len(entry.positions) for entry in batch.entries) <= self.scheduler.chunk_rows
        rows = []
        for sequence, _, positions, samples in batch.entries:
            seat, tokens = sequence.seat, sequence.tokens
            self.counts["prefilled"] += len(positions)
            for position in positions:
                activation = self._forward(batch, sequence, tokens[position], position)
                if sequence.logits is not None and (row := position - len(tokens) + len(sequence.logits)) >= 0:
                    sequence.logits[row] = activation
            if samples:
                if not sequence.remembered:
                    self._seeds[seat], self._masks[seat] = sequence.sampling.seed, 0
                history = self._history.setdefault(seat, [None] * 1000)
                history[sequence.remembered : len(tokens)] = tokens[sequence.remembered :]
                sequence.remembered = len(tokens)
                rows.append((seat, [(tokens[position], position, activation)]))
        return rows

    def _decode(self, batch):
        rows = []
        for sequence, _, positions, width in batch.entries:
            history, length, own = self._history[sequence.seat], self._lengths[sequence.seat], []
            for position in range(length - 1, length - 1 + width):
                assert position < positions.stop < sequence.max_length
                if position >= length:
                    history[position] = history[max(position - 3, 0)]
                own.append((history[position], position, self._forward(batch, sequence, history[position], position)))
            rows.append((sequence.seat, own))
        return rows

    def _forward(self, batch, sequence, token, position):
        read, targets = [], []
        for pool, memory in self.memory.items():
            first = first_visible(pool, position, self.window)
            indices = [0] if pool == "state" else range(first // PAGE, position // PAGE + 1)
            pages = [self._page_table[sequence.seat, pool, index] for index in indices]
            self._uses[id(batch)].update((sequence, pool, *each) for each in zip(indices, pages, strict=True))
            slots = [slot for page in pages for slot in memory[page]]
            read.append(tuple(slots[0 if pool == "state" else first % PAGE :][: position - first]))
            own, slot = sequence.blocks.pages[pool][indices[-1]], 0 if pool == "state" else position % PAGE
            assert (own.id, own.holders) == (pages[-1], 1), "a step writes to a page that another sequence holds"
            assert own.parent is None or slot >= len(own.tokens), "a step writes over the prefix cache"
            targets.append((memory[own.id], slot))
        activation = hash((token, *read))
        for page, slot in targets:
            page[slot] = activation
        return activation

    def _sample(self, rows):
        results = []
        for seat, own in rows:
            history, sampled = self._history[seat], []
            for token, position, activation in own:
                if sampled and token != sampled[-1]:
                    break
                mask, edges = self.mask_slots[self._masks[seat]]
                sampled.append(choose(activation, history[: position + 1], self._seeds[seat], mask))
                self.counts["edges followed"] += sampled[-1] in edges
                self._masks[seat] = edges.get(sampled[-1], self._masks[seat])
                history[position + 1], self._lengths[seat] = sampled[-1], position + 2
            results += [(token, None) for token in sampled + [REJECTED] * (len(own) - len(sampled))]
        return results
