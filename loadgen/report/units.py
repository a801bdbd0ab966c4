"""Figures as text. What is unknown is a dash, never a zero."""

from collections.abc import Sequence

UNKNOWN = "–"


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def number(value: float | None) -> str:
    """Three significant digits, but never fewer than all the whole ones."""
    if value is None or abs(value) >= 99.95 or value == 0:
        return whole(value)
    return f"{value:.{1 if abs(value) >= 9.995 else 2}f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{number(value * 1000)} ms" if value < 1 else f"{number(value)} s"


def counted(count: float, noun: str) -> str:
    return f"{number(count) if count % 1 else whole(count)} {noun}" + "s" * (count != 1)


def signed_percent(change: float) -> str:
    """A change that rounds to nothing has no sign."""
    size = size_of_change(change)
    return size if size == "0%" else f"{'+' if change > 0 else '−'}{size}"


def size_of_change(change: float) -> str:
    return "0%" if abs(change) <= 0.0005 else f"{abs(change):,.{1 if abs(change) < 0.0295 else 0}%}"


def vllm(*versions: str | None) -> str | None:
    """Such as "vLLM 0.32 and 0.36"."""
    known = sorted(set(filter(None, versions)))
    return f"vLLM {' and '.join(known)}" if known else None


def joined_labels(labels: Sequence[str]) -> str:
    """In quotes, where an "and" or a comma of their own would blur where one ends."""
    is_blurred = len(labels) > 1 and any(" and " in label or ", " in label for label in labels)
    return joined([f'"{label}"' for label in labels] if is_blurred else labels)


def joined(items: Sequence[object], last: str = "and") -> str:
    *first, final = [str(item) for item in items] or [""]
    return f"{', '.join(first)} {last} {final}" if first else final
