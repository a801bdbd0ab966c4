"""What plans, studies and comparisons all say of a speculation."""

from loadgen.core.vllm.draft_methods import method_named


def method_label(name: str) -> str:
    """From a name such as mtp-2, or none."""
    method, _, depth = name.partition("-")
    known = method_named(method)
    return f"{known.label if known else method} {depth}" if depth else "no speculation"


def break_even_sentence(
    name: str,
    length: float | None,
    published: tuple[float, float] | None,
    *,
    wins: bool,
    among_measured: bool = False,
    with_others: bool = False,
) -> str:
    """Without a length, no acceptance turns the verdict that `wins` gives."""
    label = "in simulation, " * among_measured + "together with the other changes, " * with_others + method_label(name)
    label = label[0].upper() + label[1:]
    if length is None:
        outcome = "lose here: it would win even if no" if wins else "win here: it would lose even if every"
        return f"{label} cannot {outcome} draft were accepted."
    figures = f"; published figures run from {published[0]:.1f} to {published[1]:.1f}" if published else ""
    return f"{label} wins here if it yields over {length:.{1 if length >= 1.5 else 2}f} tokens a step{figures}."
