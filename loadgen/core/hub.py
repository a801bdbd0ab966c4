"""Files of a model on Hugging Face."""

from contextlib import suppress
from pathlib import Path

from loadgen.core.errors import InputError


def download(flag: str, repository: str, name: str, revision: str | None = None) -> Path:
    """For the value of a `flag` that names nothing on this machine."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        raise InputError(
            f"{flag} {repository} is no file or folder, and Hugging Face did not give its {name} "
            f"({type(error).__name__}). Check the name, set HF_TOKEN if the model is gated, or give the file's path."
        ) from error


def download_if_there(repository: str, name: str, revision: str | None = None) -> None:
    """Puts a file that only some models have beside those that `download` gave."""
    with suppress(InputError):
        download("", repository, name, revision)
