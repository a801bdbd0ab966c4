import pytest

from loadgen import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.start_up_log import read_acceptance_log


def line(rates, steps, verified=True):
    accepted, drafted = round(sum(rates) * steps), len(rates) * steps
    return (
        f"(APIServer pid=7) INFO 05-08 16:25:09 [metrics.py:101] SpecDecoding metrics: Mean acceptance length: "
        f"{1 + sum(rates):.2f}, Accepted throughput: 48.90 tokens/s, Drafted throughput: 157.19 tokens/s, "
        f"Accepted: {accepted} tokens, Drafted: {drafted} tokens, {f'Verified: {drafted} tokens, ' * verified}"
        f"Per-position acceptance rate: {', '.join(f'{rate:.3f}' for rate in rates)}, "
        f"Avg Draft acceptance rate: {100 * accepted / drafted:.1f}%"
    )


@pytest.mark.parametrize(
    "text",
    [
        line([0.8, 0.5], 100),
        line([0.8, 0.5], 100, verified=False).partition("] ")[2],
        line([0.8, 0.5], 100).replace(" ", "\n"),
        "SpecDecoding metrics: Draft acceptance rate: 65.0%, Mean acceptance length: 2.30, Accepted: 130 tokens, "
        "Drafted: 200 tokens, Per-position acceptance rate: 0.800, 0.500",
    ],
)
def test_every_spelling_gives_the_rates_and_the_steps(text):
    logged = read_acceptance_log(text)
    assert (logged.rates, logged.length, logged.steps) == ((0.8, 0.5), 2.3, 100)


def test_lines_are_pooled_by_their_steps_and_an_earlier_depth_is_left_out():
    lines = [line([0.1], 5000), line([0.9, 0.8], 300), "INFO Avg prompt throughput: 1.0", line([0, 0], 100)]
    logged = read_acceptance_log("\n".join(lines))
    assert (logged.rates, logged.steps) == ((0.675, 0.6), 400)


def test_a_line_that_was_cut_among_its_rates_is_refused():
    with pytest.raises(InputError, match=r"add up to 1.80. Paste whole lines"):
        read_acceptance_log(line([0.8, 0.5], 100).partition(", 0.500")[0])


def test_of_a_pasted_log_only_the_last_start_counts():
    start = "INFO non-default args: {'max_model_len': 4096}"
    flags = Flags.parse("\n".join([start, line([0.2], 100), start, line([0.7], 100)]))
    assert (flags.text("max-model-len"), flags.log.acceptance.rates) == ("4096", (0.7,))
