"""A radix tree that says which snapshots hold a prefix."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from policies.prompts.tokens import Tokens, common_prefix, pack
from policies.records import Snapshot


@dataclass(slots=True)
class _Node:
    edge: Tokens
    children: dict[int, "_Node"] = field(default_factory=dict)  # keyed by the first token of each child's edge
    below: set[Snapshot] = field(default_factory=set)  # the snapshots that hold this prefix
    ending: set[Snapshot] = field(default_factory=set)  # the snapshots that hold exactly this prefix


class PrefixTree:
    """Finds snapshots by a prefix of their tokens. Each scope has a root of its own."""

    def __init__(self) -> None:
        self._roots: dict[str, _Node] = {}

    def put(self, holder: Snapshot) -> None:
        scope, tokens = holder.scope, holder.tokens
        node, depth = self._roots.setdefault(scope, _Node(pack())), 0
        while depth < len(tokens):
            child = node.children.get(tokens[depth]) or _Node(tokens[depth:])
            if (same := _matched(child, tokens, depth)) < len(child.edge):
                upper = _Node(child.edge[:same], {child.edge[same]: child}, set(child.below))
                child.edge, child = child.edge[same:], upper
            node.children[tokens[depth]] = child
            node, depth = child, depth + same
            node.below.add(holder)
        node.ending.add(holder)

    def remove(self, holder: Snapshot) -> None:
        scope, tokens = holder.scope, holder.tokens
        nodes = [self._roots[scope], *(node for node, _, _ in self._path(scope, tokens))]
        nodes[-1].ending.discard(holder)
        for parent, node in reversed(list(itertools.pairwise(nodes))):
            node.below.discard(holder)
            if not node.below:
                del parent.children[node.edge[0]]
            elif len(node.children) == 1 and not node.ending:
                (child,) = node.children.values()
                child.edge, parent.children[node.edge[0]] = node.edge + child.edge, child
        if not nodes[0].children:
            del self._roots[scope]

    def sharing(self, scope: str, tokens: Tokens) -> Iterator[tuple[int, set[Snapshot]]]:
        """Groups the snapshots by the length of their common prefix with `tokens`, longest first.

        Yields each length with its set of snapshots.
        """
        deeper: set[Snapshot] = set()
        for node, depth, _ in reversed(self._path(scope, tokens)):
            yield depth, node.below - deeper
            deeper = node.below

    def contained(self, scope: str, tokens: Tokens) -> Iterator[tuple[int, set[Snapshot]]]:
        """Yields the snapshots whose tokens are all a prefix of `tokens`, grouped by length, longest first."""
        return ((depth, node.ending) for node, depth, is_whole in reversed(self._path(scope, tokens)) if is_whole)

    def _path(self, scope: str, tokens: Tokens) -> list[tuple[_Node, int, bool]]:
        """Walks the radix tree along `tokens`, and returns the nodes that it enters.

        Each node comes with the number of tokens matched so far, and whether the node's whole edge matched.
        """
        path: list[tuple[_Node, int, bool]] = []
        node, depth = self._roots.get(scope), 0
        while node and depth < len(tokens) and (node := node.children.get(tokens[depth])):
            same = _matched(node, tokens, depth)
            depth += same
            path.append((node, depth, same == len(node.edge)))
            if same < len(node.edge):
                break
        return path


def _matched(node: _Node, tokens: Tokens, depth: int) -> int:
    theirs = tokens[depth : depth + len(node.edge)]
    return len(theirs) if theirs == node.edge else common_prefix(node.edge, theirs)
