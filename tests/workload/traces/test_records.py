import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen import InputError, inspect_trace
from loadgen.workload.traces import records
from loadgen.workload.traces.records import read_records
from tests.workload.traces.samples import RECORDS, write


def lines(values, end="\n", **options):
    return "".join(json.dumps(value, **options) + end for value in values).encode()


SAVED_AS = {
    "a byte-order mark": lambda values: b"\xef\xbb\xbf" + lines(values),
    "joined files with marks": lambda values: b"".join(b"\xef\xbb\xbf" + lines([value]) for value in values),
    "CRLF": lambda values: lines(values, "\r\n"),
    "blank lines": lambda values: b"\n" + lines(values, "\n \n\n"),
    "no last newline": lambda values: lines(values).rstrip(),
    "an array": lambda values: json.dumps(values).encode(),
    "an indented array": lambda values: json.dumps(values, indent=2).encode(),
    "indented records": lambda values: lines(values, indent=2),
    "gzip under any name": lambda values: gzip.compress(lines(values)),
}


def read(folder, content):
    (folder / "t").write_bytes(content)
    return list(read_records(folder / "t"))


@pytest.mark.parametrize("name", RECORDS)
def test_each_way_of_saving_gives_the_clean_files_result(tmp_path, name):
    path = write(tmp_path, RECORDS[name])
    clean = inspect_trace(path, agents=[2])
    for way, save in SAVED_AS.items():
        path.write_bytes(save(RECORDS[name]))
        found = inspect_trace(path, agents=[2])
        assert len(found.warnings) == len(clean.warnings), way
        found.warnings = clean.warnings
        assert found == clean, way


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=4), st.integers(1, 40), st.booleans())
def test_a_read_may_end_anywhere(tmp_path_factory, objects, chunk, as_array):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK_CHARS", chunk)
        found = read(tmp_path_factory.getbasetemp(), json.dumps(objects).encode() if as_array else lines(objects))
    assert [record.fields for record in found] == objects


def test_each_record_knows_its_line_across_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_CHARS", 3)
    found = read(tmp_path, b'\n{"a":\n1}\r\n\r\n{"b": "\xe2\x80\xa8"}\n[{}, {}]')
    places = [record.where.partition(", ")[2] for record in found]
    assert places == ["line 2", "line 5", "line 6, item 1", "line 6, item 2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n{"a": "cut', "line 2: the record is cut short"),
        (b'{}\n{"a": 1\n{"b": "the next one"}\n', "line 2: .* on line 3"),
        (b"[{},\n{}", "line 2: the file ends inside an array"),
        (b"{}\nINFO started\n", "line 2: a record must be a JSON object"),
        (b"[[{}]]", "item 1: a record must be a JSON object"),
        (b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "at most 128 levels"),
        (b'{"a": ' + b"[" * 200_000, "at most 128 levels"),
        (b'{"a": ' + b"1" * 5000 + b"}", "too many digits"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (gzip.compress(b"{}\n" * 999)[:-12], "Cannot read"),
    ],
    ids=range(10),
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("chunk", [10, 10_000])
def test_the_limit_is_on_a_record_and_not_on_a_line(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100)
    monkeypatch.setattr(records, "CHUNK_CHARS", chunk)
    assert len(read(tmp_path, json.dumps([{"a": "x" * 80}] * 50).encode())) == 50
    with pytest.raises(InputError, match="line 2: one record may hold at most 100 characters"):
        read(tmp_path, lines([{}, {"a": "x" * 200}]))
