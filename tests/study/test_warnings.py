import pytest

from loadgen.core.warnings import Caveat, Kind
from loadgen.study.findings import for_a_scenario


@pytest.mark.parametrize(
    ("cure", "in_a_scenario"),
    [
        ("Raise --timeout, or --stall-timeout.", "Raise connection.timeout, or connection.stall_timeout."),
        ("--max-steps raises it.", "workload.max_steps raises it."),
        ("Use --limit 20 or more, or --duration.", "Use --limit 20 or more, or workload.duration."),
        ("Raise vLLM's --max-model-len or --block-size.", "Raise vLLM's --max-model-len or --block-size."),
    ],
)
def test_a_cure_names_the_key_of_each_flag_that_a_study_lacks(cure, in_a_scenario):
    assert for_a_scenario(Caveat(Kind.PARTIAL, "It ended.", cure)).parts == (Kind.PARTIAL, "It ended.", in_a_scenario)


def test_an_assumed_acceptance_gets_a_scenarios_cure_whatever_its_words():
    warning = for_a_scenario(Caveat(Kind.ASSUMED_ACCEPTANCE, "A guess.", "Give --like."))
    assert warning == "A guess. Give the arm a simulation.acceptance_length."
