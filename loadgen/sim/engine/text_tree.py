"""Names for prefixes.

vLLM hashes each block together with all that came before it. Here all the text that the engine knows is a tree of
*lines*, and a line and a position name a prefix just as a block hash does. A conversation that only grows stays on
one line, so a request's work does not grow with its length or with the number of its turns.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, count
from operator import itemgetter
from weakref import WeakValueDictionary

from loadgen.core.shape import Prompt, Segment, shared_tokens
from loadgen.sim.engine.block_pool import CachedLine

_tokens = itemgetter(1)


class TextLine(CachedLine):
    """The text from a fork to a tip. It lives for as long as a request, a cached block or a branch refers to it."""

    def __init__(self, number: int, parent: "TextLine | None", *, is_reply: bool) -> None:
        super().__init__()
        self.number, self.parent = number, parent
        self.is_reply = is_reply  # it began with a reply
        self.path: Prompt = ()  # from the root to the tip
        self.tokens = 0
        self.readers: dict[Content, int] = {}  # the requests in the engine, and where each leaves this line


Prefix = tuple[CachedLine, int]  # what vLLM names by a block hash


class Content:
    """A request's prompt and output: the lines that it follows, and the position at which it leaves each.

    Where a hash also covers the next token, the block before a fork differs too, so `ends` come a token early.
    """

    __slots__ = ("ends", "lines", "prompt_tokens", "tokens")

    def __init__(self, prompt_tokens: int, tokens: int) -> None:
        self.prompt_tokens, self.tokens = prompt_tokens, tokens
        self.lines: list[TextLine] = []
        self.ends: list[int] = []

    def line_at(self, tokens: int) -> TextLine:
        """The line on which the first `tokens` tokens end."""
        return self.lines[bisect_left(self.ends, tokens)]

    def prefix(self, tokens: int) -> Prefix:
        return self.line_at(tokens), tokens

    def changes(self) -> int:
        changes = 0
        for line in self.lines:
            changes += line.changes
        return changes

    def most_shared(self) -> int:
        """No other request in the engine has more tokens in common with it."""
        shared = 0
        for line, end in zip(self.lines, self.ends, strict=True):
            if len(line.readers) == 1:
                break
            shared = end
        return shared

    def shared(self) -> int:
        """The most that another request in the engine does have in common with it."""
        for line in reversed(self.lines):
            if len(line.readers) > 1:
                own = line.readers[self]
                for other, end in line.readers.items():
                    if end >= own and other is not self:
                        return own
                return max([end for other, end in line.readers.items() if other is not self])
        return 0

    def has_private_output(self) -> bool:
        """Whether no other request in the engine holds any of its output."""
        line, start = self.lines[-1], self.prompt_tokens
        if not line.is_reply or (len(self.lines) > 1 and self.lines[-2].readers[self] > start):
            return False
        return len(line.readers) == 1 or sum(end > start for end in line.readers.values()) == 1

    def reads_what_another_keeps_private(self) -> bool:
        """Its output, or the blocks that its window leaves behind."""
        for line in self.lines:
            end = line.readers[self]
            if end >= line.slides_from:
                return True
            for other in line.readers if line.is_reply and len(line.readers) > 1 else ():
                if other is not self and other.lines[-1] is line and other.prompt_tokens < end:
                    return True
        return False

    def close(self) -> None:
        for line in self.lines:
            del line.readers[self]


class TextTree:
    def __init__(self, hash_lookahead: int = 0) -> None:
        self._hash_lookahead = hash_lookahead
        self._numbers = count()
        self._root = TextLine(next(self._numbers), None, is_reply=False)
        self._branches: WeakValueDictionary[tuple[int, int, int, str], TextLine] = WeakValueDictionary()

    def open(self, prompt: Prompt, output: Segment) -> Content:
        """Follow the text through the tree, and add what is new.

        A reply extends only a line that a reply began. So the line goes straight on whether a client sends replies
        back or leaves them out.
        """
        sizes = list(map(_tokens, prompt))
        if 0 in sizes:
            return self.open(tuple(filter(_tokens, prompt)), output)
        text, starts = (*prompt, output), list(accumulate(sizes, initial=0))
        starts.append(starts[-1] + output.tokens)
        content, line, segment = Content(starts[-2], starts[-1]), self._root, 0
        while True:
            if text[: len(line.path)] == line.path:
                shared = line.tokens
            else:
                shared = starts[segment] + shared_tokens(line.path[segment:], text[segment:])
            if shared == starts[-1]:
                return self._follow(content, line, shared)
            segment, in_reply = bisect_right(starts, shared) - 1, shared >= content.prompt_tokens
            fork = line.number, shared, starts[segment], text[segment].id
            branch = self._branches.get(fork)
            if branch or shared < line.tokens or (in_reply and not line.is_reply):
                self._follow(content, line, shared)
                if branch:
                    line = branch
                    continue
                line = self._branches[fork] = TextLine(next(self._numbers), line, is_reply=in_reply)
            if line.is_reply:
                line.path, line.tokens = text, starts[-1]
                return self._follow(content, line, line.tokens)
            line.path, line.tokens = prompt, content.prompt_tokens

    def _follow(self, content: Content, line: TextLine, end: int) -> Content:
        if end:
            content.lines.append(line)
            content.ends.append(end - self._hash_lookahead)
            line.readers[content] = end
        return content
