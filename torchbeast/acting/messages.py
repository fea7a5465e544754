"""Writes and reads the messages of a grpcio stream, in either protocol."""

import asyncio
import contextlib
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from torchbeast.acting.trouble import Trouble

M = TypeVar("M", bound=Message)


async def write_message(call: Any, message: Message) -> None:
    # The next read says what is wrong.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(message.SerializeToString())


async def read_message(call: Any, kind: type[M]) -> M:
    """Raises Trouble if the stream ends first. The caller keeps the deadline."""
    try:
        data = await call.read()
    except grpc.aio.AioRpcError as error:
        raise Trouble(f"the stream ended: {error.details()}") from None
    if not isinstance(data, bytes):
        raise Trouble("the stream ended: no reason")
    return parse_message(data, kind)


def parse_message(data: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Trouble(f"the server's reply is malformed: it is no {kind.__name__}") from None
