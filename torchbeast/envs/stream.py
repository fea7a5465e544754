"""The server's side of one group's stream, whatever carries it."""

from collections.abc import Callable, Generator, Iterator

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.faults import fault_text
from torchbeast.envs.frame_stacks import FramePacker
from torchbeast.envs.group import Group
from torchbeast.envs.members import Members
from torchbeast.envs.shared_memory import SharedMemory
from torchbeast.envs.spaces import space_to_wire
from torchbeast.errors import EnvError, UsageError

Replies = Generator[wire.Reply, None, None]


def serve_group(
    load_factory: Callable[[], EnvFactory],
    hello: wire.Hello,
    requests: Iterator[wire.Request],
    members: Members,
    memory: SharedMemory | None = None,
) -> Replies:
    """Answers the `requests` after `hello` until they end or the group fails.

    The caller closes `members`, which may take long, once it has sent the last reply.
    """
    try:
        _check_hello(hello)
        group = Group(load_factory(), hello, members)
        first_reply = group.first_reply(memory.map(group) if memory else _private_buffer(group))
        yield _welcome(group, hello, members)
        if memory:
            memory.serve(group, first_reply)
        else:
            yield from _steps(group, requests)
    except (UsageError, EnvError) as error:
        is_usage = isinstance(error, UsageError)
        yield wire.Reply(fault=wire.Fault(message=fault_text(error), usage=is_usage))


def _steps(group: Group, requests: Iterator[wire.Request]) -> Replies:
    packer = FramePacker(group.writer, group.sent_leaves, group.stack_axes)
    last_steps = packer.pack if group.stack_axes else lambda: bytes(group.writer.reply)
    yield wire.Reply(steps=last_steps())
    for request in requests:
        if not request.HasField("actions"):
            raise UsageError("After its hello, a stream takes only actions.")
        group.step(request.actions)
        yield wire.Reply(steps=last_steps())


def _check_hello(hello: wire.Hello) -> None:
    if hello.version < 1:
        raise UsageError(
            f"A stream must open with a hello that gives a protocol version; "
            f"this server speaks version {protocol.VERSION}."
        )
    protocol.check_group_size(len(hello.env_indices))
    if len(hello.seeds) != len(hello.env_indices):
        raise UsageError("A hello must give one seed for each env.")
    if len(hello.tasks) not in (0, len(hello.env_indices)):
        raise UsageError("A hello must give a task for each env, or for none.")
    if len(hello.info_keys) > protocol.MAX_INFO_KEYS:
        raise UsageError(f"--info_keys takes at most {protocol.MAX_INFO_KEYS} keys.")
    if hello.HasField("shared_memory_slot"):
        raise UsageError("Only the learner that started a server can share memory with it.")


def _private_buffer(group: Group) -> memoryview:
    for what, size, limit in (
        ("A reply", group.max_reply_size, protocol.MAX_REPLY_BYTES),
        ("The actions", group.actions_size, protocol.MAX_REQUEST_BYTES),
    ):
        if size > limit:
            raise UsageError(
                f"{what} of this group could take {size} bytes, over the limit of {limit}. "
                "Lower --num_actors, or raise --groups_per_server."
            )
    return memoryview(bytearray(group.max_reply_size))


def _welcome(group: Group, hello: wire.Hello, members: Members) -> wire.Reply:
    features = {
        protocol.EPISODIC_LIFE: group.has_lives,
        protocol.FRAME_STACKS: group.stack_axes,
        protocol.OPTIONS: protocol.OPTIONS in hello.features,
    }
    welcome = wire.Welcome(
        version=protocol.VERSION,
        observation_space=space_to_wire(group.observation_space),
        action_space=space_to_wire(group.action_space),
        features=[name for name, is_used in features.items() if is_used],
        info_shapes=[wire.Shape(sizes=shape) for _, shape in group.info_shapes],
        frame_stacks=[wire.FrameStack(leaf=at, axis=axis) for at, axis in group.stack_axes.items()],
        notes=members.notes,
        vector_size=members.vector_size,
    )
    return wire.Reply(welcome=welcome)
