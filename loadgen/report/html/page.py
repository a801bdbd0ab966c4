"""From a template and its values to a page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from loadgen.report import units
from loadgen.report.safe_text import split_at_commands, visible

_TEMPLATES = Environment(
    loader=PackageLoader("loadgen.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FILTERS = (units.whole, units.number, units.percent, units.seconds, units.counted, split_at_commands)
_TEMPLATES.filters |= {function.__name__: function for function in _FILTERS}


def render(template: str, *, title: str, simulated: bool, **values: object) -> str:
    """`simulated` marks the page, and each chart and table on it."""
    return visible(_TEMPLATES.get_template(template).render(title=title, simulated=simulated, **values))
