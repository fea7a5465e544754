"""What our server and the 2019 one share: the port or socket, and the 2019 service."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from torchbeast.envs import rpcenv
from torchbeast.envs.access import Access
from torchbeast.errors import EnvError, UsageError

logger = logging.getLogger(__name__)

# gRPC refuses a status of over 8 KiB, and escapes each byte to up to three.
_MAX_STATUS_BYTES = 2000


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


def add_2019_service(server: grpc.Server, steps_of: Callable[[Any, Any], Iterator[Any]]) -> None:
    """`steps_of` takes the actions and the context. Its EnvError ends that stream alone."""

    def handle(actions: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        try:
            yield from steps_of(actions, context)
        except EnvError as error:
            logger.error("%s", error)
            ending = str(error).encode(errors="backslashreplace")[-_MAX_STATUS_BYTES:]
            context.abort(grpc.StatusCode.INTERNAL, ending.decode(errors="ignore"))

    handler = grpc.stream_stream_rpc_method_handler(
        handle, rpcenv.Action.FromString, rpcenv.Step.SerializeToString
    )
    handlers = grpc.method_handlers_generic_handler(rpcenv.SERVICE, {"StreamingEnv": handler})
    server.add_generic_rpc_handlers([handlers])


def _accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        return True
    return False
