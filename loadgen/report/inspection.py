"""The document of a workload's shape."""

from collections.abc import Iterator

from loadgen.report.document import Block, Bullets, Document, Paragraph, Table
from loadgen.report.units import counted, number, percent, seconds, whole
from loadgen.workload.compaction import ContextCost
from loadgen.workload.traces.inspection import Cure, Inspection
from loadgen.workload.traces.misses.causes import MENDABLE

_COUNTS = {"recorded": "as recorded", "tokenizer": "by the tokenizer", "estimated": "estimated"}


def inspection_document(found: Inspection, name: str) -> Document:
    subagents = f" ({found.subagents:,} of them sub-agents)" if found.subagents else ""
    tokens = f"{whole(found.prompt_tokens)} prompt and {whole(found.output_tokens)} output tokens"
    release = f" For vLLM {found.vllm_version}." if found.vllm_version else ""
    return Document(
        name,
        f"{counted(found.tasks, 'task')}{subagents}, {counted(found.steps, 'step')}",
        [*_tables(found), Paragraph("\n".join(_needs(found))), Paragraph("\n".join(_reuse(found))), *_losses(found)],
        subtitle=f"Format: {found.format}. {tokens}, {_COUNTS[found.token_counts]}.{release}",
        warnings=found.warnings,
    )


def _tables(found: Inspection) -> Iterator[Table]:
    sizes = {
        "Steps a task": found.steps_per_task,
        "First prompt": found.first_prompt,
        "Growth a step": found.growth_per_step,
        "Reply": found.output_per_step,
        "Longest context": found.longest_context,
    }
    rows = [(label, whole(size.p50), whole(size.p95), whole(size.max)) for label, size in sizes.items() if size]
    yield Table("Steps and tokens", ("", "Median", "p95", "Most"), rows)
    needs = [(whole(n.agents) + " (scaled)" * n.scaled, whole(n.typical), whole(n.peak)) for n in found.kv_tokens]
    yield Table("The KV cache that it needs", ("Agents", "KV tokens, typical", "At the peak"), needs)
    if found.shorter_contexts:
        header = ("--max-model-len", "Tasks too long for it", "Compactions", "More prefill", "More output")
        costs = [_cost(each, found) for each in found.shorter_contexts]
        yield Table("What a shorter context would cost", header, costs)


def _cost(cost: ContextCost, found: Inspection) -> tuple[str, ...]:
    """Against the prefill that an ample cache leaves."""
    prefill = found.prompt_tokens * (1 - (found.best_cached_fraction or 0))
    tasks = whole(cost.tasks) + f" ({cost.too_long:,} even if compacted)" * bool(cost.too_long)
    more = (cost.prompt_tokens / max(1, prefill), cost.output_tokens / max(1, found.output_tokens))
    return whole(cost.context), tasks, whole(cost.compactions), *map(percent, more)


def _needs(found: Inspection) -> Iterator[str]:
    if found.longest_context:
        about = "" if found.token_counts == "recorded" else "about "
        yield f"The longest task needs a --max-model-len of {about}{found.longest_context.max:,}."
    if found.cut_steps:
        yield f"The context is cut or rewritten at {counted(found.cut_steps, 'step')}."
    if found.delay_s:
        yield f"Agents wait {seconds(found.delay_s)} between steps, in all."
    if found.last_arrival_s:
        yield f"Tasks arrive over {seconds(found.last_arrival_s)}."
    if found.saved:
        yield f"Saved without its text: {found.saved}"


def _reuse(found: Inspection) -> Iterator[str]:
    yield (
        f"At best {percent(found.best_cached_fraction)} of the prompt tokens come from the cache, in blocks of "
        f"{found.block_size:,}; {percent(found.best_cached_fraction_within_tasks)} without sharing between tasks."
    )
    if found.recorded_cached_fraction is not None:
        more = found.recorded_cached_fraction > (found.best_cached_fraction or 0) + 0.01
        why = ": it held more than the log shows, such as its own replies or earlier traffic" if more else ""
        yield f"The server reported {percent(found.recorded_cached_fraction)}{why}."


def _losses(found: Inspection) -> Iterator[Block]:
    mended = f"With these mended, the best would be {percent(found.reusable_fraction)}."
    yield Bullets(f"The client's part. {mended}", [miss.sentence() for miss in found.misses or ()])
    yield Bullets("The server's part.", [miss.sentence() for miss in found.server_misses or ()])
    if found.cures:
        yield Bullets(f"Simulated with {counted(found.cures[0].agents, 'agent')}.", list(map(_worth, found.cures)))
        yield Paragraph("`loadgen simulate --mend` says more.", "quiet")
    elif any(miss.cause in MENDABLE for miss in found.misses):
        yield Paragraph("Add --model and --card to see what a cure is worth in tasks an hour.")


def _worth(cure: Cure) -> str:
    mended = "every cause" if cure.cause == "all" else cure.cause
    before, after = number(cure.tasks_per_hour), number(cure.mended_tasks_per_hour)
    return f"{before} tasks an hour as it is, and {after} with {mended} mended."
