from typing import Any

import pytest

from loadgen.core.errors import InputError
from loadgen.core.user_files import UserFile, read_user_file

SURPRISES = ("no", "On", "true", "010", "1.10", "1e3", "1:30", "2026-13-45", "=")
ALIAS_BOMB = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


class Arm(UserFile):
    flags: str = ""


class Example(UserFile):
    name: str
    agents: int = 1
    duration: float = 1
    controls: bool = True
    names: tuple[str, ...] = ()
    body: dict[str, Any] = {}
    arms: dict[str, Arm | None] = {}


def read(tmp_path, text):
    path = tmp_path / "example.yaml"
    path.write_bytes(text.encode())
    return read_user_file(path, Example)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, "\ufeffname: 4090\r\nagents: '2'\r\n") == Example(name="4090", agents=2)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("agents: 010", "agents", 10),
        ("agents: 1e3", "agents", 1000),
        ("agents: 1_000", "agents", 1000),
        ("duration: 1e-3", "duration", 0.001),
        ("controls: off", "controls", False),
        ("controls: No", "controls", False),
        ("names: [no, On, true, 010, 1.10, 1e3, 1:30, 2026-13-45, =]", "names", SURPRISES),
        ('names: ["\\ud83d\\ude00"]', "names", ("\U0001f600",)),
        ("arms: {on: , off: , 010: , null: }", "arms", dict.fromkeys(["on", "off", "010", "null"])),
        ("arms: {a: &a {flags: off}, b: {<<: *a}}", "arms", dict.fromkeys("ab", Arm(flags="off"))),
        ("body: {a: [010, 1e3, false, 1:30, '1', ~]}", "body", {"a": [10, 1000, False, "1:30", "1", None]}),
    ],
)
def test_a_value_means_what_its_writer_meant(tmp_path, line, key, value):
    assert getattr(read(tmp_path, f"name: a\n{line}"), key) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nmae: a", "unknown key nmae. Did you mean name?"),
        ("name: a\narms: {mtp: {flag: x}}", "unknown key arms.mtp.flag. Did you mean flags?"),
        ("agents: 2", "the key name is missing"),
        ("name: a\nagents: many", "agents: Input should be a valid integer"),
        ("name: a\nname: b", "line 2 is not valid YAML: the key name stands twice"),
        ("name: [a", "not valid YAML"),
        ("name: !!python/name:os.getcwd", "not valid YAML"),
        ("name: a\nduration: 1:30", "duration: Input should be a valid number"),
        ("name: a\nagents: yes", "agents: Input should be a valid integer"),
        ("name: a\nduration: 1e999", "duration: Input should be a finite number"),
        ('name: "\\ud800"', "line 1 is not valid YAML: .* half of a character"),
        ("name: {{model}}", "a key must be a name"),
        ("body: &a {b: *a}", "an alias .* that holds itself"),
        pytest.param(ALIAS_BOMB, "once its aliases .* are written out", id="nested aliases"),
        pytest.param(ALIAS_BOMB.replace("[*", "{<<: [*").replace("]", "]}"), "once its aliases", id="nested merges"),
        ("", "key: value"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"example\.yaml.*{message}"):
        read(tmp_path, text)
