"""Plays a small job through a layout and through the stock model, since a model can misread a
batch, and a kernel can be wrong, without an error."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pipeline.engine.kv.checked import floats
from pipeline.engine.kv.layout import Feed, KVHandle, Layout, SnapshotHandle, placeholder
from pipeline.engine.kv.page_plan import SHORT_FEED
from pipeline.engine.kv.page_table import PAGE
from pipeline.engine.model.network import Network
from pipeline.engine.model.specs import MlxLmCache

_STEPS = 4  # that a row decodes. With more, a fault that fades would not reach the median
_CHUNK = 256  # tokens of a prompt in one pass, which macOS's watchdog does not mind
_HOLDERS = 8  # a scene's rows and snapshots, at most
_STATES = 4  # copies of its recurrent state that each may need, with a draft and a spare seat
_CROWD = 8192  # tokens; more than a layout makes room for unasked

T = TypeVar("T")


class NoRoom(Exception):
    """A layout has refused a row or a snapshot."""


class Scene(NamedTuple):
    """The lengths of a prefix, and of what each row adds to it."""

    prefix: int
    short: tuple[int, ...]  # the first two are close enough for one to be padded to the other
    long: tuple[int, ...]
    draft: int  # tokens that each short row drafts, all wrong

    @property
    def length(self) -> int:
        """No position is past this."""
        return self.prefix + max(*self.long, max(self.short) + self.draft) + _STEPS

    def room(self, layout: Layout) -> int:
        """A budget that is enough for it."""
        tokens = self.length + -self.length % _CHUNK
        return _HOLDERS * (tokens * _token_bytes(layout) + _STATES * layout.snapshot_bytes(0))


def near_scene(context: int) -> Scene:
    """With so few tokens, one that is misread changes the logits even in half precision."""
    prefix = 5
    return Scene(prefix, (9, 7, 2), (min(SHORT_FEED + 1, context - prefix - _STEPS),), draft=2)


def far_scene(reach: int, context: int) -> Scene:
    """Rows share over `reach` tokens. Two feeds are long, and a step's short ones have 16 tokens.

    A page more than a window lets one be freed, and the odd tokens leave one partly filled.
    """
    own = Scene(0, (9, 7), (SHORT_FEED + 2, SHORT_FEED + 1), draft=7)
    return own._replace(prefix=min(reach + PAGE + 3, context - own.length))


@dataclass(eq=False)
class _Row:
    text: list[int]
    kv: KVHandle
    length: int  # of the text that is fed

    @property
    def prompt_length(self) -> int:
        return len(self.text) - _STEPS


class Result(NamedTuple):
    """The logits that a row got in one pass."""

    row: _Row
    step: int
    decoded: int  # how many tokens they follow, beyond the prompt
    logits: mx.array


class Probe:
    """A scene's tokens, and the logits that its rows get one at a time."""

    def __init__(self, network: Network, scene: Scene, seed: int) -> None:
        self.scene = scene
        self._network = network
        # The last ids are often control tokens, or were never trained.
        ids = range(min(network.vocab_size // 2, 10_000))
        random = Random(seed)
        prefix = random.choices(ids, k=scene.prefix)
        lengths = *scene.short, *scene.long
        self._texts = [prefix + random.choices(ids, k=length + _STEPS) for length in lengths]

    def play(self, layout: Layout, budget: int, takes_stock_caches: bool) -> list[Result]:
        """Takes each path that a run can, and never waits for a result.

        Saved prefixes are the model's own caches. If the layout `takes_stock_caches`, a row starts
        from those, to show that each array is where the model has it.
        """
        scene = self.scene
        stage = _Stage(layout, self.scene.length)
        first = stage.open(self._texts[0], None, 0)
        stage.run([stage.last_chunk(first, scene.prefix)._replace(logits=0)])
        prefixes = [_fits(layout.snapshot(first.kv, scene.prefix))] * len(self._texts)
        stage.close(first)
        if takes_stock_caches:
            prefixes[1] = _fits(layout.restore(deepcopy(self._stock_prefix), scene.prefix))
        starts = list(zip(self._texts, prefixes, strict=True))

        short = [stage.open(*start, scene.prefix) for start in starts[: len(scene.short)]]
        stage.run([stage.last_chunk(row, row.prompt_length) for row in short])

        # Long prompts join rows that decode, and whose drafts are refused.
        long = [stage.open(*start, scene.prefix) for start in starts[len(scene.short) :]]
        prompts = [stage.last_chunk(row, row.prompt_length) for row in long]
        draft = list(range(scene.draft)) if layout.can_undo_drafts else []
        stage.run([*prompts, *(stage.next_token(row, draft) for row in short)])

        leaver, rester, *others = [*short, *long, stage.copy_through_export(long[0])]
        stage.crowd(budget)
        stage.decode([leaver, *others])
        stage.close(leaver)
        for _ in range(2):  # the second finds its batch as the first left it
            stage.decode([rester, *others])
        return stage.results

    def error(self, results: list[Result]) -> float:
        """How far the logits are from the stock model's, as a share of their spread.

        Rounding can send one token to another expert. A fault spoils a row or a pass, so this is
        the worst median of any of those.
        """
        by_row = defaultdict(list)
        by_step = defaultdict(list)
        for row, step, decoded, logits in results:
            expected = self._stock_logits[self._texts.index(row.text)][decoded]
            error = (floats(logits) - expected).std() / (expected.std() + 1e-9)
            by_row[row].append(error)
            by_step[step].append(error)
        medians = [np.median(errors) for errors in by_row.values()]
        # A restored row rounds as its source does, so two of a pass's four may be off by chance.
        medians += [np.quantile(errors, 0.5, method="lower") for errors in by_step.values()]
        return float(np.max(medians))

    @cached_property
    def _stock_prefix(self) -> list[MlxLmCache]:
        caches = make_prompt_cache(self._network.model)
        prefix = self._texts[0][: self.scene.prefix]
        for start in range(0, len(prefix), _CHUNK):
            self._network(mx.array([prefix[start : start + _CHUNK]]), caches, [])
            mx.eval([cache.state for cache in caches])
        return caches

    @cached_property
    def _stock_logits(self) -> list[np.ndarray]:
        """For each text, those after its prompt and after each later token."""
        found = []
        for text in self._texts:
            own = text[self.scene.prefix :]
            caches = deepcopy(self._stock_prefix)
            # In short feeds, since a device may replace the model's recurrence for long ones.
            head = own[:-SHORT_FEED]
            tail = own[-SHORT_FEED:]
            if head:
                self._network(mx.array([head]), caches, [])
            picks = list(range(len(tail)))[-_STEPS - 1 :]
            logits = self._network(mx.array([tail]), caches, picks)
            assert logits is not None
            found.append(floats(logits))
        return found


class _Stage:
    """Does with a layout what the scheduler does."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self._layout = layout
        self._capacity = capacity
        self._rows: dict[KVHandle, _Row] = {}
        self._steps = 0
        self.results: list[Result] = []

    def open(self, text: list[int], prefix: SnapshotHandle | None, length: int) -> _Row:
        kv = _fits(self._layout.open(prefix, length, self._capacity))
        self._rows[kv] = _Row(text, kv, length)
        return self._rows[kv]

    def close(self, row: _Row) -> None:
        self._layout.close(row.kv)

    def last_chunk(self, row: _Row, end: int) -> Feed:
        """The feed that ends a prompt. Those before it are run now."""
        step = min(_CHUNK, self._layout.max_feed)
        while row.length + step < end:
            self.run([Feed(row.kv, row.length, row.text[row.length : row.length + step])])
        return Feed(row.kv, row.length, row.text[row.length : end], logits=1)

    def next_token(self, row: _Row, draft: Sequence[int] = ()) -> Feed:
        tokens = [row.text[row.length], *draft]
        return Feed(row.kv, row.length, tokens, logits=len(tokens), undoable=len(draft))

    def decode(self, rows: list[_Row]) -> None:
        """A step whose tokens are still on the device."""
        unread = mx.array([row.text[row.length] for row in rows], mx.uint32)
        feeds = [Feed(row.kv, row.length, [placeholder(i)], 1) for i, row in enumerate(rows)]
        self.run(feeds, unread)

    def run(self, feeds: list[Feed], unread: mx.array | None = None) -> None:
        for feed in feeds:
            _fits(self._layout.reserve(feed.kv, feed.start, feed.end))
        logits = self._layout.forward(feeds, unread)
        first = 0
        for feed in feeds:
            row = self._rows[feed.kv]
            row.length = feed.end - feed.undoable
            if logits is not None and feed.logits:
                decoded = row.length - row.prompt_length
                self.results.append(Result(row, self._steps, decoded, mx.array(logits[first])))
            first += feed.logits
        self._steps += 1

    def copy_through_export(self, row: _Row) -> _Row:
        """A second row that goes on from where this one is, as from a saved prefix."""
        snapshot = _fits(self._layout.snapshot(row.kv, row.length))
        caches = self._layout.export(snapshot, row.length)
        self._layout.drop(snapshot)
        return self.open(row.text, _fits(self._layout.restore(caches, row.length)), row.length)

    def crowd(self, budget: int) -> None:
        """Lets a huge row come and go, so that the storage is resized under the others."""
        token_bytes = _token_bytes(self._layout)
        tokens = min(budget // token_bytes, _CROWD) if token_bytes else 0
        tokens = tokens * 3 // 4
        while tokens > self._capacity:
            kv = self._layout.open(None, 0, tokens)
            if kv:
                fitted = self._layout.reserve(kv, 0, tokens)
                self._layout.close(kv)
                if fitted:
                    return
            tokens = tokens * 3 // 4


def _token_bytes(layout: Layout) -> int:
    """What a token takes if no window lets it go."""
    return layout.snapshot_bytes(1) - layout.snapshot_bytes(0)


def _fits(result: T | None) -> T:
    if not result:
        raise NoRoom("the scene does not fit in its budget")
    return result
