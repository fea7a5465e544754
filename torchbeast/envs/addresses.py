"""The addresses that servers listen on and learners dial."""

import re

from torchbeast.errors import UsageError

_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})")


def check_address(address: str, flag: str) -> str:
    match = _HOST_AND_PORT.fullmatch(address)
    if re.fullmatch("unix:.+", address) or (match and int(match[2]) < 2**16):
        return address
    raise UsageError(
        f"{flag}: {address!r} is not an address. "
        "Write HOST:PORT, such as 127.0.0.1:4431, or unix:PATH."
    )
