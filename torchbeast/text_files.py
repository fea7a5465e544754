"""Reads the small text files that users name in flags."""

from pathlib import Path

from torchbeast.errors import UsageError

MAX_CHARACTERS = 2**20


def read_text(name: str, flag: str) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{flag} {name}: {error.strerror}. Fix the path.") from None
    except UnicodeError:
        raise UsageError(f"{flag} {name} is not UTF-8 text. Save it as that.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{flag} {name} is over 1 MiB. Fix the path.")
    return text
