"""Route by dotted patterns, where `*` is one word and `#` any number of them.

The patterns form a trie of words. A match walks it and meets each node at most once for each
position in the key, so no pattern is exponential and unrelated bindings cost nothing. A key or
pattern has at most 256 words, which bounds the recursion.
"""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.exchanges.base import Content, Router, Rule, Rules


def split_words(key: bytes) -> list[bytes]:
    """The empty key has no words; any other empty word counts."""
    return key.split(b".") if len(key) else []


class TrieNode:
    def __init__(self) -> None:
        self.literals: dict[bytes, TrieNode] = {}
        self.star: TrieNode | None = None
        self.hash: TrieNode | None = None
        self.rules: Rules | None = None
        # For a `#` node: in match number `visit`, positions from `tried_from` on are done.
        self.visit = 0
        self.tried_from = 0

    def child(self, word: bytes) -> TrieNode | None:
        if word == b"*":
            return self.star
        return self.hash if word == b"#" else self.literals.get(word)

    def set_child(self, word: bytes, node: TrieNode | None) -> None:
        if word == b"*":
            self.star = node
        elif word == b"#":
            self.hash = node
        elif node is None:
            del self.literals[word]
        else:
            self.literals[word] = node

    def is_empty(self) -> bool:
        return self.rules is None and self.star is None and self.hash is None and not self.literals


class TopicRouter(Router):
    def __init__(self) -> None:
        self._root = TrieNode()
        self._visit = 0

    def _path(self, words: list[bytes]) -> list[TrieNode]:
        path = [self._root]
        for word in words:
            node = path[-1].child(word)
            if node is None:
                node = TrieNode()
                path[-1].set_child(word, node)
            path.append(node)
        return path

    def bind(self, rule: Rule) -> None:
        node = self._path(split_words(rule.key))[-1]
        if node.rules is None:
            node.rules = Rules()
        node.rules.add(rule)

    def unbind(self, rule: Rule) -> None:
        words = split_words(rule.key)
        path = self._path(words)
        rules = path[-1].rules
        assert rules is not None
        rules.remove(rule)
        if rules.is_empty():
            path[-1].rules = None
        while words and path.pop().is_empty():
            path[-1].set_child(words.pop(), None)

    def route(self, key: bytes, content: Content, found: list[object]) -> None:
        self._visit += 1
        self._match(self._root, split_words(key), 0, found)

    def _match(self, node: TrieNode, words: list[bytes], at: int, found: list[object]) -> None:
        any_words = node.hash
        if any_words is not None:
            if any_words.visit != self._visit:
                any_words.visit = self._visit
                any_words.tried_from = len(words) + 1
            while any_words.tried_from > at:
                any_words.tried_from -= 1
                self._match(any_words, words, any_words.tried_from, found)
        if at == len(words):
            if node.rules is not None:
                node.rules.collect(found)
            return
        if node.star is not None:
            self._match(node.star, words, at + 1, found)
        if node.literals:
            literal = node.literals.get(words[at])
            if literal is not None:
                self._match(literal, words, at + 1, found)
