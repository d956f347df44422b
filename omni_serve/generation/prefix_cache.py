"""The keys and values of earlier sequences, so that a system prompt or a history is read once.

The cache is a tree of blocks, in which the path to a block spells all the tokens before it. So
sequences that begin alike share blocks. A sequence copies the blocks that match its prompt into its
own KV cache, and the blocks that it computes are copied into the tree.

The least recently used block is evicted first, which is always the end of some sequence. By itself
that rule would miss every time when more conversations take turns than fit, since each would evict
the one that comes next. So a sequence that returns to find its blocks evicted may evict only blocks
that nobody has used since its last turn. The conversations that fit then stay, and those that have
ended make way.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

_MAX_REMEMBERED_BLOCKS = 1 << 15
"""How many evicted blocks leave the time of their last use behind."""

_Tokens = tuple[int, ...]


class KVBlock(Protocol):
    """A copy of one block's keys and values in the host's memory, in a runner's own form."""

    @property
    def nbytes(self) -> int: ...


BlockT = TypeVar("BlockT", bound=KVBlock)


class BlockStore(Protocol[BlockT]):
    """The KV caches of a runner's sequences, as far as blocks are copied from and to them."""

    block_positions: int

    def copy_block(self, id: str, start: int, end: int) -> BlockT | None:
        """Copy these positions, which begin a block. None: they can no longer be read."""

    def append_blocks(self, id: str, blocks: Sequence[BlockT], count: int) -> None:
        """Add the first `count` positions of these blocks to a sequence, in place of a pass."""


@dataclass(eq=False, slots=True)
class _Node(Generic[BlockT]):
    """One cached block. Only a leaf can have fewer tokens than a whole block."""

    parent: "_Node[BlockT] | None"
    tokens: _Tokens
    path_hash: int
    """Stands for the block once it is evicted. A collision affects only what is evicted next."""
    block: BlockT | None
    """None in the root, and after eviction."""
    last_used: int = 0
    children: "list[_Node[BlockT]]" = field(default_factory=list)
    """Sorted by their tokens. No child's tokens are the start of another's."""

    def index_for(self, tokens: _Tokens) -> int:
        return bisect_left(self.children, tokens, key=attrgetter("tokens"))

    def best_child(self, tokens: _Tokens) -> "tuple[_Node[BlockT] | None, int]":
        """The child that has the longest start in common with `tokens`, and that length."""
        index = self.index_for(tokens)
        best = None
        best_length = 0
        for child in self.children[max(index - 1, 0) : index + 1]:
            length = _common_length(child.tokens, tokens)
            if length > best_length:
                best = child
                best_length = length
        return best, best_length


@dataclass(slots=True)
class _Cursor(Generic[BlockT]):
    """How far one sequence has come in the tree."""

    tokens: Sequence[int]
    node: _Node[BlockT]
    position: int = 0
    """The number of tokens on the path to `node`, its own included."""
    restoring: bool = True
    previous_turn: int | None = None
    """If the sequence has met a block that was evicted: when that block was last used."""


class PrefixCache(Generic[BlockT]):
    """Keeps up to `max_bytes` of the blocks that the sequences in `store` have computed.

    A sequence calls `open`, then `restore` for as long as it `is_restoring`, and then `save` after
    each pass. Its keys and values must depend on nothing but its tokens.
    """

    def __init__(self, store: BlockStore[BlockT], max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._store = store
        self._block_positions = store.block_positions
        self._root: _Node[BlockT] = _Node(None, (), 0, None)
        self._cursors: dict[str, _Cursor[BlockT]] = {}
        self._clock = 0
        self._node_bytes: OrderedDict[_Node[BlockT], int] = OrderedDict()
        """The least recently used is first. A block comes before its parent, so that is a leaf."""
        self._evicted: OrderedDict[int, int] = OrderedDict()
        """When each block that was evicted or turned away was last used, by its `path_hash`."""

    def open(self, id: str, tokens: Sequence[int]) -> None:
        """Begin a sequence. `tokens` is its prompt, to which the caller appends each output."""
        self._cursors[id] = _Cursor(tokens, self._root)

    def is_restoring(self, id: str) -> bool:
        return id in self._cursors and self._cursors[id].restoring

    def restore(self, id: str, max_bytes: int) -> int:
        """Give a sequence the next cached positions of its prompt, and return how many.

        One call stops at the first block that reaches `max_bytes`. The prompt's last token is never
        restored, because its logits are needed.
        """
        cursor = self._cursors[id]
        blocks = []
        count = 0
        num_bytes = 0
        while cursor.restoring and num_bytes < max_bytes:
            end = min(cursor.position + self._block_positions, len(cursor.tokens) - 1)
            child, length = cursor.node.best_child(tuple(cursor.tokens[cursor.position : end]))
            cursor.restoring = length == self._block_positions
            if child is None or child.block is None:
                break
            blocks.append(child.block)
            count += length
            num_bytes += child.block.nbytes
            if cursor.restoring:
                cursor.node = child
                cursor.position = end
        if blocks:
            self._touch(cursor.node)
            self._store.append_blocks(id, blocks, count)
        return count

    def save(self, id: str, num_computed: int) -> None:
        """Keep the whole blocks among the first `num_computed` positions of a sequence."""
        while id in self._cursors:
            end = self._cursors[id].position + self._block_positions
            if end > num_computed:
                return
            self._save_block(id, end)

    def close(self, id: str, num_computed: int) -> None:
        """Keep the rest of a sequence, while the store still holds it, and forget its id."""
        self.save(id, num_computed)
        if id in self._cursors and self._cursors[id].position < num_computed:
            self._save_block(id, num_computed)
        self._cursors.pop(id, None)

    def _save_block(self, id: str, end: int) -> None:
        """Move a sequence's cursor to `end`. If that block is not kept, no later one can be."""
        cursor = self._cursors[id]
        block_tokens = tuple(cursor.tokens[cursor.position : end])
        node, length = cursor.node.best_child(block_tokens)
        if length < len(block_tokens):
            if node is not None and length == len(node.tokens):
                self._remove(node)  # The new block continues it, and takes its place.
            node = self._insert(id, block_tokens)
        if node is None:
            del self._cursors[id]
            return
        self._touch(node)
        cursor.node = node
        cursor.position = end

    def _insert(self, id: str, tokens: _Tokens) -> _Node[BlockT] | None:
        """Add the block that follows a sequence's cursor, if it can be read and is given room."""
        cursor = self._cursors[id]
        parent = cursor.node
        if parent is not self._root and parent.block is None:
            return None
        block = self._store.copy_block(id, cursor.position, cursor.position + len(tokens))
        if block is None:
            return None

        path_hash = hash((parent.path_hash, tokens))
        last_used = self._evicted.pop(path_hash, None)
        if cursor.previous_turn is None:
            cursor.previous_turn = last_used
        self._touch(parent)
        if not self._make_room(block.nbytes, unused_since=cursor.previous_turn or self._clock):
            self._remember(path_hash, self._clock)
            return None

        node = _Node(parent, tokens, path_hash, block)
        parent.children.insert(parent.index_for(tokens), node)
        self._node_bytes[node] = block.nbytes
        self.num_bytes += block.nbytes
        return node

    def _make_room(self, num_bytes: int, unused_since: int) -> bool:
        """Evict blocks that were last used before that time. False: there are too few."""
        while self.num_bytes + num_bytes > self.max_bytes:
            oldest = next(iter(self._node_bytes), None)
            if oldest is None or oldest.last_used >= unused_since:
                return False
            self._remove(oldest)
            self._remember(oldest.path_hash, oldest.last_used)
        return True

    def _remove(self, leaf: _Node[BlockT]) -> None:
        assert leaf.parent is not None and not leaf.children
        del leaf.parent.children[leaf.parent.index_for(leaf.tokens)]
        self.num_bytes -= self._node_bytes.pop(leaf)
        leaf.block = None

    def _remember(self, path_hash: int, last_used: int) -> None:
        self._evicted[path_hash] = last_used
        if len(self._evicted) > _MAX_REMEMBERED_BLOCKS:
            self._evicted.popitem(last=False)

    def _touch(self, node: _Node[BlockT]) -> None:
        """Mark a block and all before it as just used."""
        self._clock += 1
        while node.parent is not None:
            node.last_used = self._clock
            self._node_bytes.move_to_end(node)
            node = node.parent


def _common_length(first: _Tokens, second: _Tokens) -> int:
    if first == second:
        return len(first)
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
