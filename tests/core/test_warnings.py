import copy
import json
import pickle

import pytest

from loadgen.core.files import pretty_json
from loadgen.core.warnings import Caveat, Kind, of_kind

FEW = Caveat(Kind.FEW_TASKS, "Only 3 tasks ran.", "Raise --limit.")


def test_a_warning_is_a_string_to_the_programs_that_read_it():
    assert FEW == "Only 3 tasks ran. Raise --limit."
    assert json.loads(pretty_json([FEW])) == json.loads(json.dumps([FEW])) == ["Only 3 tasks ran. Raise --limit."]


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda warning: pickle.loads(pickle.dumps(warning))])
def test_it_keeps_its_parts_between_processes(carry):
    carried = carry(FEW)
    assert (carried, carried.kind, carried.cause, carried.cure) == (FEW, Kind.FEW_TASKS, FEW.cause, FEW.cure)


def test_it_is_picked_by_its_kind_whatever_its_words():
    warnings = [Caveat(Kind.PARTIAL, FEW.cause), FEW.about("mtp")]
    assert of_kind(warnings, Kind.FEW_TASKS) == ["mtp: Only 3 tasks ran. Raise --limit."]
