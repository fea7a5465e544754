"""Opens a server's port or socket, or says why it cannot."""

import contextlib
import socket

import grpc

from torchbeast.envs.access import Access
from torchbeast.errors import UsageError


def listen(server: grpc.Server, address: str, access: Access) -> str:
    """Returns the address, with the port that the system chose in place of port 0."""
    is_unix = address.startswith("unix:")
    # gRPC would replace the socket file of a live server.
    if is_unix and _accepts_connections(address.removeprefix("unix:")):
        raise UsageError(f"Cannot listen on {address}: address in use. Choose another path.")
    try:
        if access.certificate:
            credentials = grpc.ssl_server_credentials(
                [(access.key, access.certificate)],
                access.authorities or None,
                require_client_auth=bool(access.authorities),
            )
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        cause = (
            "its folder is missing or read-only, or the path is over 107 bytes"
            if is_unix
            else "address in use, or not an address of this host"
        )
        raise UsageError(f"Cannot listen on {address}: {cause}. Choose another.") from None
    return address if is_unix else f"{address.rpartition(':')[0]}:{port}"


def _accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        return True
    return False
