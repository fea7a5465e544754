"""What a server's welcome says of its envs, and which such offer a run takes."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium.spaces import Discrete

from torchbeast._core import Ending
from torchbeast.acting.trouble import Trouble
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.frame_stacks import Stack, stack_along
from torchbeast.envs.from_old_api import ANY_ACTION
from torchbeast.envs.infos import Shapes, info_leaves
from torchbeast.envs.spaces import (
    AnySpace,
    flatten_actions,
    flatten_space,
    space_from_wire,
    space_to_wire,
)
from torchbeast.errors import UsageError

_USUAL_ACTIONS = 6  # Pong's.


class Offer(NamedTuple):
    """What the envs are like."""

    observation_space: AnySpace
    action_space: AnySpace
    info_shapes: Shapes
    has_lives: bool

    def with_actions(self, count: int | None) -> "Offer":
        """As --num_actions has it."""
        space = self.action_space
        if count is None:
            return (
                self._replace(action_space=Discrete(_USUAL_ACTIONS))
                if space == ANY_ACTION
                else self
            )
        if not isinstance(space, Discrete) or count > space.n:
            raise UsageError(
                f"--num_actions is {count}, but the env's actions are {space}. Drop it."
            )
        return self._replace(action_space=Discrete(count, start=space.start))

    def to_saved(self) -> dict[str, Any]:
        """For a checkpoint. Spaces are as on the wire."""
        return {
            "observation": space_to_wire(self.observation_space).SerializeToString(),
            "action": space_to_wire(self.action_space).SerializeToString(),
            "info": {key: list(shape) for key, shape in self.info_shapes},
        }

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Offer":
        observations, actions = (
            space_from_wire(wire.Space.FromString(saved[name]))
            for name in ("observation", "action")
        )
        shapes = [(key, tuple(shape)) for key, shape in saved["info"].items()]
        return Offer(observations, actions, shapes, has_lives=False)

    def __str__(self) -> str:
        info = f" with info {dict(self.info_shapes)}" * bool(self.info_shapes)
        return f"{self[:2]}{info}{' and lives' * self.has_lives}"


def read_welcome(reply: wire.Reply, info_keys: Sequence[str]) -> tuple[Offer, list[Stack]]:
    """Raises Trouble unless `reply` is a welcome that this learner can use."""
    if not reply.HasField("welcome"):
        raise Trouble.in_place_of("welcome", reply)
    welcome = reply.welcome
    if welcome.version != protocol.VERSION:
        raise Trouble(
            f"It speaks protocol version {welcome.version} and this learner {protocol.VERSION}. "
            "Install the same torchbeast on both.",
            Ending.REFUSAL,
        )
    try:
        shapes = [tuple(shape.sizes) for shape in welcome.info_shapes]
        offer = Offer(
            space_from_wire(welcome.observation_space),
            space_from_wire(welcome.action_space),
            list(zip(info_keys, shapes, strict=True)),
            protocol.EPISODIC_LIFE in welcome.features,
        )
        leaves = flatten_space(offer.observation_space, "observation")[0]
        every_leaf = (
            leaves + info_leaves(offer.info_shapes) + flatten_actions(offer.action_space)[0]
        )
        if protocol.size_of(every_leaf, 1) > protocol.MAX_REPLY_BYTES:
            raise ValueError("one env's step would not fit a message")
        axes = {stack.leaf: stack.axis for stack in welcome.frame_stacks}
        return offer, [stack_along(leaves, *pair) for pair in sorted(axes.items())]
    # Gymnasium checks some of a space's arguments with assert.
    except (ValueError, TypeError, AssertionError) as error:
        raise Trouble(f"The server's welcome is malformed: {error}", Ending.REFUSAL) from None


class Agreement:
    """The offer of most of the servers that have made one by the time of `decide`."""

    def __init__(self) -> None:
        self.offer: Offer | None = None
        self.vector_size = 1  # Every group must have a multiple of this many envs.
        self._holder = ""
        self._proposals: dict[int, tuple[str, Offer]] = {}  # By each group's first env.
        self._servers: dict[str, str] = {}  # By each group's name.
        self._is_decided = asyncio.Event()

    def __len__(self) -> int:
        return len(self._proposals)

    def propose(self, env_ids: range, server: str, name: str, offer: Offer) -> None:
        if self.offer is None:
            self._servers[name] = server
            self._proposals[env_ids.start] = name, offer

    def decide(self, favoured: set[str]) -> list[Trouble]:
        """The `favoured` servers' votes come first. Returns what is wrong with each other offer."""

        def votes(kind: list[tuple[str, Offer]]) -> tuple[int, int]:
            servers = {self._servers[name] for name, _ in kind}
            return len(servers & favoured), len(servers)

        proposals = [self._proposals[start] for start in sorted(self._proposals)]
        kinds: list[list[tuple[str, Offer]]] = []
        for proposal in proposals:
            if same := next((kind for kind in kinds if kind[0][1] == proposal[1]), None):
                same.append(proposal)
            else:
                kinds.append([proposal])
        chosen = max(kinds, key=votes)
        self._holder, self.offer = chosen[0]
        self._proposals.clear()
        self._is_decided.set()
        return [self._refusal(*kind[0]) for kind in kinds if kind is not chosen]

    async def check(self, name: str, offer: Offer) -> None:
        """Waits for `decide`. Raises Trouble if that chose another offer."""
        await self._is_decided.wait()
        if offer != self.offer:
            raise self._refusal(name, offer)

    def _refusal(self, name: str, offer: Offer) -> Trouble:
        return Trouble(
            f"All envs must have the same spaces, but {self._holder} have {self.offer} "
            f"and {name} have {offer}.",
            Ending.REFUSAL,
        )
