"""From our own count of a prompt's tokens to the server's."""

from bisect import bisect_left
from collections import defaultdict

from loadgen.core.shape import Prompt, Segment, tokens_in


class Ruler:
    """A server tells only where each prompt ends. Places in between are interpolated, and once placed they stay."""

    def __init__(self) -> None:
        self._marks: dict[str, list[tuple[int, int]]] = defaultdict(lambda: [(0, 0)])  # a segment's: ours, the server's

    def measured(self, prompt: Prompt, tokens: int) -> Prompt:
        """The prompt, stretched to the `tokens` that the server counted in it."""
        scale = tokens / tokens_in(prompt)
        stretched = []
        for segment in prompt[:-1]:
            length = min(self._place(segment, scale), tokens)
            stretched.append(Segment(segment.id, length))
            tokens -= length
        self._mark(prompt[-1], tokens)
        return tuple(segment for segment in (*stretched, Segment(prompt[-1].id, tokens)) if segment.tokens)

    def length(self, prefix: Prompt) -> int:
        """The server's count for the start of a prompt that was measured."""
        return sum(self._place(segment, 1.0) for segment in prefix)

    def _place(self, segment: Segment, scale: float) -> int:
        marks = self._marks[segment.id]
        index = bisect_left(marks, (segment.tokens, 0))
        ours, theirs = marks[index - 1]
        if index < len(marks):
            scale = (marks[index][1] - theirs) / (marks[index][0] - ours)
        return self._mark(segment, theirs + round(scale * (segment.tokens - ours)))

    def _mark(self, segment: Segment, length: int) -> int:
        marks = self._marks[segment.id]
        index = bisect_left(marks, (segment.tokens, 0))
        if index == len(marks) or marks[index][0] != segment.tokens:
            marks.insert(index, (segment.tokens, length))
        return marks[index][1]
