"""The base of what a command returns."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

import msgspec

Row = Mapping[str, object]


class Result(msgspec.Struct, kw_only=True):
    def as_json(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return msgspec.json.decode(msgspec.json.encode(self, enc_hook=str), type=dict[str, Any])

    def table(self) -> list[Row]:
        """The rows that a notebook shows: by default, one for each figure that is known."""
        return [{"figure": name, "value": value} for name, value in _flattened(self.as_json()) if name != "warnings"]

    def _repr_html_(self) -> str:
        rows = self.table()
        header = "".join(f"<th>{escape(name)}</th>" for name in (rows[0] if rows else ()))
        body = "".join("<tr>" + "".join(f"<td>{_cell(value)}</td>" for value in row.values()) + "</tr>" for row in rows)
        warnings = "".join(f"<p>Warning: {escape(text)}</p>" for text in getattr(self, "warnings", ()))
        return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>{warnings}"


def _flattened(content: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in content.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(place): item for place, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value not in (None, []):
            yield prefix + name, value


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, list | tuple):
        return "; ".join(map(_cell, value))
    return "–" if value is None else escape(str(value))
