import pytest

from loadgen.core.errors import InputError
from loadgen.core.user_files import UserFile, read_user_file


class Arm(UserFile):
    flags: str = ""


class Example(UserFile):
    name: str
    agents: int = 1
    arms: dict[str, Arm | None] = {}


def read(tmp_path, text):
    path = tmp_path / "example.yaml"
    path.write_bytes(text.encode())
    return read_user_file(path, Example)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, "\ufeffname: 4090\r\nagents: '2'\r\n") == Example(name="4090", agents=2)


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
        ("name: 2026-13-45", "not valid YAML"),
        ("", "key: value"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"example\.yaml.*{message}"):
        read(tmp_path, text)
