"""The pieces that the dashboard's queries are made of. `$name` is one of its variables."""


def ours(name: str, *matchers: str) -> str:
    return "loadgen_" + name + "{" + ", ".join(['arm=~"$arm"', 'arm!~"$plain"', *matchers]) + "}"


def vllms(name: str) -> str:
    return "vllm:" + name + '{instance=~"$server"}'


def arm_rate(name: str, *matchers: str, by: str = "") -> str:
    return f"sum by (arm, source{by and ', ' + by}) (rate({ours(name, *matchers)}[$window]))"


def while_running(name: str, *matchers: str) -> str:
    """A rate over the part of the window in which the arm ran, which a plain rate dilutes at a run's start and end."""
    return ratio(arm_rate(name, *matchers), arm_rate("wall_seconds_total"))


def server_rate(name: str) -> str:
    return f"sum by (instance) (rate({vllms(name)}[$window]))"


def ratio(numerator: str, denominator: str, matching: str = "") -> str:
    """Has no value where the denominator is 0."""
    return f"{numerator} /{matching and ' ' + matching} ({denominator} > 0)"


def with_source(by_instance: str) -> str:
    """Labels a server's figure `simulated` where that server is `loadgen serve`, which alone exports the joules."""
    marks = {"simulated": "loadgen:simulated_energy_joules_total", "measured": "vllm:num_requests_running"}
    sources = " or on (instance) ".join(
        f'label_replace(group by (instance) ({metric}), "source", "{source}", "", "")'
        for source, metric in marks.items()
    )
    return f"({by_instance}) * on (instance) group_left (source) ({sources})"


def server_ratio(numerator: str, denominator: str) -> str:
    return with_source(ratio(server_rate(numerator), server_rate(denominator)))
