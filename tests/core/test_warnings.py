import copy
import json
import pickle

import pytest

from loadgen.core.files import JsonLinesFile, decode_json, pretty_json
from loadgen.core.records import Run, RunInfo
from loadgen.core.run_folder import read_info, write_run
from loadgen.core.warnings import Caveat, Kind, of_kind

FEW = Caveat(Kind.FEW_TASKS, "Only 3 tasks ran.", "Raise --limit.")


def test_a_warning_is_a_string_to_the_programs_that_read_it():
    assert FEW == "Only 3 tasks ran. Raise --limit."
    assert json.loads(pretty_json([FEW])) == json.loads(json.dumps([FEW])) == ["Only 3 tasks ran. Raise --limit."]


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda warning: pickle.loads(pickle.dumps(warning))])
def test_it_keeps_its_parts_between_processes(carry):
    carried = carry(FEW)
    assert (carried, carried.kind, carried.cause, carried.cure) == (FEW, Kind.FEW_TASKS, FEW.cause, FEW.cure)


def test_a_run_folder_holds_its_text_and_gives_back_its_parts(tmp_path):
    write_run(tmp_path, Run(info=RunInfo(source="simulated", agents=1, warnings=[FEW])))
    assert json.loads((tmp_path / "run.json").read_text())["warnings"] == [FEW]
    assert [warning.parts for warning in read_info(tmp_path).warnings] == [FEW.parts]


def test_a_line_of_records_keeps_its_parts(tmp_path):
    file = JsonLinesFile(tmp_path / "lines")
    file.add([FEW])
    file.close()
    assert decode_json((tmp_path / "lines").read_text(), list[Caveat], "")[0].parts == FEW.parts


def test_a_kind_from_a_later_release_leaves_the_words(tmp_path):
    stored = {"format": 1, "source": "measured", "agents": 1, "warnings": ["Hot. Cool it."]}
    (tmp_path / "run.json").write_text(json.dumps(stored | {"warning_parts": [["too_hot", "Hot.", "Cool it."]]}))
    assert [warning.parts for warning in read_info(tmp_path).warnings] == [(Kind.UNKNOWN, "Hot.", "Cool it.")]


def test_it_is_picked_by_its_kind_whatever_its_words():
    warnings = [Caveat(Kind.PARTIAL, FEW.cause), FEW.about("mtp")]
    assert of_kind(warnings, Kind.FEW_TASKS) == ["mtp: Only 3 tasks ran. Raise --limit."]
