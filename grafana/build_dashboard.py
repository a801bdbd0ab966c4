"""Builds dashboards/loadgen.json with Grafana's foundation SDK: `python grafana/build_dashboard.py`."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from promql import arm_rate, ours, ratio, server_rate, server_ratio, vllms, while_running, with_source

OUTPUT = Path(__file__).parent / "dashboards" / "loadgen.json"
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
ARM = "{{arm}} ({{source}})"
SERVER = "{{instance}} ({{source}})"
SHARE = "percentunit"
WINDOWS = {span: span for span in ("30s", "1m", "5m", "15m")}
HIDDEN_ARMS = {"hide": ".+[(]plain.+[)]", "show": "()"}  # a study names them like `baseline (plain, 8)`
COMPLETED = 'outcome="completed"'
REUSE_COLOURS = {"full": "green", "one_block_short": "yellow", "partial": "orange", "none": "red"}

Panel = stat.Panel | timeseries.Panel


def total(title: str, meaning: str, unit: str, expression: str) -> stat.Panel:
    """Each arm's latest value in the time range, so that it outlasts the command.

    NaN marks the moments when an arm lacks the figure, so that none is shown from an earlier run of the same name.
    """
    latest = f"last_over_time(({expression} or {ours('wall_seconds_total')} * NaN)[$__range:1s]) >= 0"
    return (
        stat.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .with_target(prometheus.Dataquery().ref_id("A").expr(f"sort_desc({latest})").legend_format(ARM).instant())
        .unit(unit)
        .decimals(0)
        .no_value("Not measured")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(styles.BigValueTextMode.VALUE_AND_NAME)
        .color_mode(styles.BigValueColorMode.NONE)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .orientation(styles.VizOrientation.HORIZONTAL)
        .span(8)
        .height(6)
    )


def chart(title: str, meaning: str, unit: str, lines: dict[str, str], span: int = 8) -> timeseries.Panel:
    """`lines` maps a legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .unit(unit)
        .min(0)
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .line_width(2)
        .fill_opacity(8)
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
        .span(span)
        .height(8)
    )
    for ref_id, (name, expression) in zip("ABCD", lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(expression).legend_format(name).range())
    return panel.axis_soft_max(1) if unit == SHARE else panel


def totals() -> list[Panel]:
    completed, solved = ours("tasks_total", COMPLETED), ours("tasks_solved_total")
    wall, joules = ours("wall_seconds_total"), ours("energy_joules_total")
    so_far = "Tasks under way count only when they end, so this settles as the run goes."
    reuse = ours("step_reuse_total")
    full = ours("step_reuse_total", 'reuse="full"')
    return [
        total("Tasks an hour", so_far, "locale", "3600 * " + ratio(completed, wall, "ignoring (outcome)")),
        total(
            "Cached fraction",
            "Cached tokens over prompt tokens, from the replies' own usage.",
            SHARE,
            ratio(ours("cached_tokens_total"), ours("prompt_tokens_total")),
        ),
        total("Joules per task", so_far, "locale", ratio(joules, completed, "ignoring (outcome)")),
        total("Solved an hour", "Only graded runs have it.", "locale", "3600 * " + ratio(solved, wall)),
        total(
            "Steps with full reuse",
            "The share of steps that found all their history in the cache.",
            SHARE,
            ratio(full, f"sum without (reuse) ({reuse})", "ignoring (reuse)"),
        ),
        total("Joules per solved task", "It includes the energy of unsolved tasks.", "locale", ratio(joules, solved)),
    ]


def work() -> list[Panel]:
    return [
        chart(
            "Task rate",
            "Tasks an hour, over the window.",
            "short",
            {
                f"{ARM} completed": "3600 * " + while_running("tasks_total", COMPLETED),
                f"{ARM} solved": "3600 * " + while_running("tasks_solved_total"),
            },
        ),
        chart("Active agents", "Those with a task, in a request or a tool.", "short", {ARM: ours("active_agents")}),
        chart(
            "vLLM: queue",
            "Requests that wait while the KV cache is nearly full are waiting for memory.",
            "short",
            {
                f"{SERVER} {state}": with_source(f"sum by (instance) ({vllms(f'num_requests_{state}')})")
                for state in ("running", "waiting")
            },
        ),
        chart(
            "Tasks by outcome",
            "Running totals. Only completed tasks count towards tasks an hour.",
            "short",
            {ARM + " {{outcome}}": ours("tasks_total") + " > 0"},
        ),
        chart(
            "Output tokens a second", "Counted as replies end.", "short", {ARM: while_running("output_tokens_total")}
        ),
        chart(
            "vLLM: draft acceptance",
            "Accepted over drafted tokens. Empty without speculation.",
            SHARE,
            {SERVER: server_ratio("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total")},
        ),
    ]


def cache() -> list[Panel]:
    by_bucket, steps = arm_rate("step_reuse_total", by="reuse"), arm_rate("step_reuse_total")
    reuse = chart(
        "Steps by reuse",
        "How much of its own history each step found in the prefix cache. Empty where the block size is unknown.",
        SHARE,
        {ARM + " {{reuse}}": ratio(by_bucket, steps, "ignoring (reuse) group_left ()")},
        span=12,
    )
    for name, colour in REUSE_COLOURS.items():
        fixed = models.FieldColor(mode=models.FieldColorModeId.FIXED, fixed_color=colour)
        reuse.override_by_regexp(f"/ {name}$/", [models.DynamicConfigValue(id_val="color", value=fixed)])
    return [
        reuse,
        chart(
            "vLLM: prefix-cache hit rate",
            "vLLM counts every client's tokens, when it admits a request; loadgen its own, when the reply ends.",
            SHARE,
            {
                SERVER: server_ratio("prefix_cache_hits_total", "prefix_cache_queries_total"),
                f"{ARM} cached fraction": ratio(arm_rate("cached_tokens_total"), arm_rate("prompt_tokens_total")),
            },
            span=12,
        ),
        chart(
            "vLLM: KV usage",
            "Blocks that requests hold. Cached blocks that none holds count as free, so reuse can fail below 100%.",
            SHARE,
            {SERVER: with_source(f"avg by (instance) ({vllms('kv_cache_usage_perc')})")},
            span=12,
        ),
        chart(
            "vLLM: preemptions a minute",
            "Requests that lost their blocks midway, and must be computed again.",
            "short",
            {SERVER: with_source("60 * " + server_rate("num_preemptions_total"))},
            span=12,
        ),
    ]


def latency() -> list[Panel]:
    histograms = {
        "Time to first token": "time_to_first_token_seconds_bucket",
        "Step time": "step_duration_seconds_bucket",
        "Task time": "task_duration_seconds_bucket",
    }
    meaning = "As the client sees it, estimated from histogram buckets. The run's summary has exact percentiles."
    return [
        chart(
            title,
            meaning,
            "s",
            {f"{ARM} p{rank}": f"histogram_quantile({rank / 100}, {arm_rate(name, by='le')})" for rank in (50, 95, 99)},
        )
        for title, name in histograms.items()
    ]


def energy() -> list[Panel]:
    watts = f"({arm_rate('energy_joules_total')} > 0)"
    power = f"({while_running('energy_joules_total')} > 0)"
    per_task = {
        f"{ARM} completed": ratio(watts, arm_rate("tasks_total", COMPLETED)),
        f"{ARM} solved": ratio(watts, arm_rate("tasks_solved_total")),
    }
    return [
        chart("Power", "The server's cards, while the arm runs. Empty without a meter.", "watt", {ARM: power}, span=12),
        chart("Energy per task", "Idle draw included. Empty without a meter.", "joule", per_task, span=12),
    ]


def data_source() -> dashboard.DatasourceVariable:
    """Each variable is given an id, because the SDK would give them all the same one."""
    return dashboard.DatasourceVariable("datasource").id("datasource").label("Data source").type("prometheus")


def choice(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .id(name)
        .label(label)
        .datasource(SOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )


def menu(name: str, label: str, meaning: str, values: dict[str, str], default: str) -> dashboard.CustomVariable:
    options = {text: models.VariableOption(text == default, text, value) for text, value in values.items()}
    return (
        dashboard.CustomVariable(name)
        .id(name)
        .label(label)
        .description(meaning)
        .values(",".join(f"{text} : {value}" for text, value in values.items()))
        .options(list(options.values()))
        .current(options[default])
    )


def build() -> str:
    board = (
        dashboard.Dashboard("loadgen")
        .uid("loadgen")
        .description("Agent load on a vLLM server: tasks, cache reuse, latency and energy, beside vLLM's own metrics.")
        .tags(["loadgen", "vllm"])
        .time("now-30m", "now")
        .refresh("5s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(data_source())
        .with_variable(choice("arm", "Arm", "label_values(loadgen_active_agents, arm)"))
        .with_variable(choice("server", "vLLM server", "label_values(vllm:num_requests_running, instance)"))
        .with_variable(
            menu("window", "Window", "For rates. It should hold four scrapes and some tasks.", WINDOWS, "1m")
        )
        .with_variable(menu("plain", "Plain runs", "A study's short benchmarks before each arm.", HIDDEN_ARMS, "hide"))
    )
    rows = {"Totals": totals(), "Work": work(), "Cache": cache(), "Latency": latency(), "Energy": energy()}
    for position, (title, panels) in enumerate(rows.items(), start=1):
        board.with_row(dashboard.Row(title).id(100 * position))
        for number, panel in enumerate(panels, start=1):
            board.with_panel(panel.id(100 * position + number))
    return json.dumps(board.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(build())
