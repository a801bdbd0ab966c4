import bz2
import gzip
import lzma
import shutil
import sys
import tracemalloc

import pytest

from loadgen import InputError, Load, inspect_trace
from loadgen.workload.sources import make_workload
from loadgen.workload.traces import records
from loadgen.workload.traces.readers import tables
from tests.workload.traces.samples import LOGS, RECORDS, dialogue, requests_of, say, warned, write

COUNTS = {"mooncake": (3, 3), "kv-cache-tester": (1, 3)}


def counts(found):
    return found.format, found.tasks, found.steps


@pytest.mark.parametrize("name", RECORDS)
def test_each_format_is_told_by_content(tmp_path, name):
    assert counts(inspect_trace(write(tmp_path, RECORDS[name], "x.txt"))) == (name, *COUNTS.get(name, (2, 6)))


@pytest.mark.parametrize("name", RECORDS)
def test_a_limit_takes_the_first_tasks_unchanged(tmp_path, name):
    path = write(tmp_path, RECORDS[name])
    first = make_workload(Load(trace=path, limit=1))
    assert (first.count, first.shape(0)) == (1, make_workload(Load(trace=path)).shape(0))


def test_a_limit_stops_the_reading(tmp_path):
    path = write(tmp_path, [{"messages": [say("user", "a"), say("assistant", "b")]}] * 1001)
    path.write_text(path.read_text() + "not JSON")
    assert inspect_trace(path, limit=2).tasks == 2


def test_bare_requests_are_told_by_their_extending_one_another(tmp_path):
    bare = [{"messages": request["messages"]} for request in requests_of(dialogue("a"))]
    assert counts(inspect_trace(write(tmp_path, bare))) == ("requests", 1, 3)


def test_chats_that_end_like_requests_are_in_doubt(tmp_path):
    path = write(tmp_path, [{"messages": dialogue(name)[:-1]} for name in "ab"])
    found = inspect_trace(path)
    assert counts(found) == ("conversations", 2, 4) and warned(found, "--trace-format requests")
    assert counts(inspect_trace(path, trace_format="requests")) == ("requests", 2, 2)
    assert not warned(inspect_trace(path, trace_format="conversations"), "--trace-format")


def test_requests_logged_with_their_replies_appended_are_in_doubt(tmp_path):
    path = write(tmp_path, [{"messages": dialogue("a")[:end]} for end in (3, 5, 7)])
    assert warned(inspect_trace(path), "--trace-format requests")
    found = inspect_trace(path, trace_format="requests")
    assert counts(found) == ("requests", 1, 3) and not warned(found, "assumed")


def test_a_folder_is_its_visible_logs(tmp_path):
    for name in ("a.json", "b.JSON", ".hidden.json"):
        write(tmp_path, [RECORDS["kv-cache-tester"][0] | {"id": name}], name)
    assert counts(inspect_trace(tmp_path)) == ("kv-cache-tester", 2, 6)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no tasks"),
        ([{"prompt": "a"}], "line 1: this is no trace that loadgen knows"),
        ([*RECORDS["conversations"], *RECORDS["mooncake"]], "line 3: .*`messages`"),
        ([{"messages": "hello"}], "line 1: Expected `array`"),
        ([{"traj": [say("user", "a")]}], "holds no tasks. Conversations without a reply"),
        ([{"family": 0, "prefix_tokens": 10**12, "steps": [{"new_tokens": 1, "output_tokens": 1}]}], "10,000,000"),
    ],
)
def test_what_is_no_trace_is_refused(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        inspect_trace(write(tmp_path, records))


def test_a_misspelt_format_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean requests"):
        inspect_trace(write(tmp_path, []), trace_format="request")


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("log.jsonl.1", bytes),
        ("log.jsonl.2.gz", gzip.compress),
        ("log.jsonl-20260302.xz", lzma.compress),
        ("log.2026-03-02.jsonl.bz2", bz2.compress),
        ("old/march/gateway.log", bytes),
        ("xaa", bytes),
    ],
)
def test_every_log_in_a_folder_is_read_whatever_its_name(tmp_path, name, pack):
    older = write(tmp_path, requests_of(dialogue("a")), "log.jsonl").read_bytes()
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(pack(older))
    write(tmp_path, requests_of(dialogue("b")), "log.jsonl")
    (tmp_path / "README.md").write_text("Our logs.")
    (tmp_path / "new.jsonl").touch()
    found = inspect_trace(tmp_path)
    assert counts(found) == ("requests", 2, 6) and not warned(found, "skipped")


def test_rotated_files_are_read_from_the_oldest(tmp_path):
    for seconds, name in enumerate(["t.jsonl.10", "t.jsonl.9", "t.jsonl"], 1):
        line = {"timestamp": seconds, "input_length": seconds, "output_length": 1, "hash_ids": [seconds]}
        write(tmp_path, [line], name)
    assert inspect_trace(tmp_path, limit=2).prompt_tokens == 1 + 2


@pytest.mark.parametrize("name", ["azure-llm-inference.csv", "bailian.jsonl", "sharegpt.json", "miss-none.jsonl"])
def test_a_log_beside_its_compressed_copy_counts_once(tmp_path, name):
    shutil.copy(LOGS / name, tmp_path)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((LOGS / name).read_bytes()))
    found = inspect_trace(tmp_path)
    assert counts(found) == counts(inspect_trace(LOGS / name)) and warned(found, "counted once")


def test_a_folder_of_two_formats_is_refused_until_one_is_chosen(tmp_path):
    for name in ("requests", "mooncake"):
        write(tmp_path, RECORDS[name], f"{name}.jsonl")
    with pytest.raises(InputError, match=r"mooncake\.jsonl.* and .*requests\.jsonl.*--trace-format"):
        inspect_trace(tmp_path)
    found = inspect_trace(tmp_path, trace_format="requests")
    assert counts(found) == ("requests", 2, 6) and warned(found, "mooncake.jsonl")


def test_a_broken_file_among_the_logs_stops_the_reading(tmp_path):
    write(tmp_path, RECORDS["requests"], "log.jsonl")
    (tmp_path / "log.jsonl.1").write_text('of a line"}]}\n')
    with pytest.raises(InputError, match=r"log\.jsonl\.1, line 1"):
        inspect_trace(tmp_path)


@pytest.mark.parametrize(("kind", "words"), [("zip", "zip archive"), ("tar", "tar archive"), ("gztar", "tar archive")])
def test_an_archive_is_called_one(tmp_path, kind, words):
    write(tmp_path, RECORDS["requests"])
    with pytest.raises(InputError, match=f"{words}.*Unpack it"):
        inspect_trace(shutil.make_archive(tmp_path / "logs", kind, tmp_path, "trace.jsonl"))


@pytest.mark.parametrize("name", ["kv-cache-tester", "mooncake", "tau-bench"])
def test_parquet_gives_what_its_json_does(tmp_path, name):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS[name]), tmp_path / "t")
    found, clean = inspect_trace(tmp_path / "t"), inspect_trace(write(tmp_path, RECORDS[name]))
    assert (counts(found), found.prompt_tokens) == (counts(clean), clean.prompt_tokens)


def test_parquet_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "t").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"Parquet .*agent-loadgen\[parquet\]"):
        inspect_trace(tmp_path / "t")


AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


@pytest.mark.parametrize(
    ("start", "filling"),
    [(AZURE, "1"), (AZURE, ","), (AZURE, '"\n",'), ('{"messages": "', "a"), ('[{"messages": [', "0,")],
)
def test_an_endless_record_is_refused_before_it_is_held(tmp_path, monkeypatch, start, filling):
    for module in (records, tables):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 50_000)
    monkeypatch.setattr(records, "CHUNK_CHARS", 1000)
    (tmp_path / "t").write_text(start + filling * 5_000_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="one record may hold at most 50,000"):
        inspect_trace(tmp_path / "t")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    "record",
    [
        {"hunter2": 1},
        {"messages": [say("user", "a")], "timestamp": "hunter2"},
        {"messages": [say("hunter2", "a")]},
        {"requests": [], "hash_id_scope": "hunter2"},
    ],
)
def test_an_error_shows_none_of_the_log(tmp_path, record):
    with pytest.raises(InputError, match="line 1") as error:
        inspect_trace(write(tmp_path, [record]))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("name", ["gateway.1", "gateway.txt", "old.zip"])
def test_no_file_that_may_hold_calls_is_left_out_in_silence(tmp_path, name):
    write(tmp_path, RECORDS["requests"], "gateway")
    (tmp_path / name).write_text('INFO {"messages": []}')
    assert warned(inspect_trace(tmp_path), name)


def test_bare_counts_beside_a_log_are_not_counted_again(tmp_path):
    write(tmp_path, RECORDS["requests"], "requests.jsonl")
    write(tmp_path, [{"request_id": 1, "ts": 5, "prompt_tokens": 90, "completion_tokens": 9}], "costs.jsonl")
    found = inspect_trace(tmp_path)
    assert counts(found) == ("requests", 2, 6) and warned(found, "costs.jsonl")
