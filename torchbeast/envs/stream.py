"""The server's side of one group's stream, whatever carries it."""

from collections.abc import Generator, Iterator
from contextlib import closing

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.faults import fault_text
from torchbeast.envs.group import Group
from torchbeast.envs.shared_memory import SharedMemorySlot
from torchbeast.envs.spaces import space_to_wire
from torchbeast.errors import EnvError, UsageError

Replies = Generator[wire.Reply, None, None]


def serve_group(
    factory: EnvFactory, requests: Iterator[wire.Request], slots: dict[int, SharedMemorySlot]
) -> Replies:
    """Answers `requests` until they end or the group fails. Takes the slot that it uses."""
    try:
        hello = _check_hello(next(requests, wire.Request()))
        slot = _take_slot(hello, slots)
        with closing(Group(factory, hello)) as group:
            first_reply = group.first_reply(slot.map(group) if slot else _private_buffer(group))
            yield _welcome(group)
            if slot:
                slot.serve(group, first_reply)
                return
            yield wire.Reply(steps=bytes(first_reply))
            for request in requests:
                yield wire.Reply(steps=bytes(group.step(request.actions)))
    except (UsageError, EnvError) as error:
        is_usage = isinstance(error, UsageError)
        yield wire.Reply(fault=wire.Fault(message=fault_text(error), usage=is_usage))


def _check_hello(request: wire.Request) -> wire.Hello:
    hello = request.hello
    if hello.version < 1:
        raise UsageError(
            f"A stream must open with a hello that gives a protocol version; "
            f"this server speaks version {protocol.VERSION}."
        )
    if not 1 <= len(hello.env_indices) <= protocol.MAX_ENVS_PER_GROUP:
        raise UsageError(
            f"A group has 1 to {protocol.MAX_ENVS_PER_GROUP} envs, not {len(hello.env_indices)}. "
            "Lower --num_actors or add servers."
        )
    if len(hello.seeds) != len(hello.env_indices):
        raise UsageError("A hello must give one seed for each env.")
    if len(hello.info_keys) > protocol.MAX_INFO_KEYS:
        raise UsageError(f"--info_keys takes at most {protocol.MAX_INFO_KEYS} keys.")
    return hello


def _take_slot(hello: wire.Hello, slots: dict[int, SharedMemorySlot]) -> SharedMemorySlot | None:
    if not hello.HasField("shared_memory_slot"):
        return None
    if slot := slots.pop(hello.shared_memory_slot, None):
        return slot
    raise UsageError("Only the learner that started a server can share memory with it.")


def _private_buffer(group: Group) -> memoryview:
    if group.max_reply_size > protocol.MAX_MESSAGE_BYTES:
        raise UsageError(
            f"A reply of this group could take {group.max_reply_size} bytes, over the limit of "
            f"{protocol.MAX_MESSAGE_BYTES}. Lower --num_actors or add servers."
        )
    return memoryview(bytearray(group.max_reply_size))


def _welcome(group: Group) -> wire.Reply:
    welcome = wire.Welcome(
        version=protocol.VERSION,
        observation_space=space_to_wire(group.observation_space),
        action_space=space_to_wire(group.action_space),
        features=[protocol.EPISODIC_LIFE] * group.ends_at_lost_lives,
        info_shapes=[wire.Shape(sizes=shape) for _, shape in group.info_shapes],
    )
    return wire.Reply(welcome=welcome)
