"""What a learner asks of each group, what the server answers, and which spaces a run takes."""

import asyncio
import collections
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium.spaces import Discrete

from torchbeast._core import Ending
from torchbeast.envs.factory import Tasks
from torchbeast.envs.games import MAX_PLAYERS
from torchbeast.envs.old_gym import ANY_ACTION
from torchbeast.envs.seeds import env_seed
from torchbeast.envs.spaces import STATE_KEY, AnySpace, flatten_actions, flatten_space, size_of
from torchbeast.envs.steppers import MAX_OPTIONS_BYTES
from torchbeast.envs.values import Shapes, info_leaves
from torchbeast.errors import UsageError
from torchbeast.fleet.dialing import ServerFault
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.protocol.frame_stacks import Stack, stack_along
from torchbeast.protocol.messages import space_from_wire, space_to_wire
from torchbeast.settings.config import Config
from torchbeast.settings.saved_values import check_is_json, from_saved

_USUAL_ACTIONS = 6  # Pong's.


class Handshakes:
    """Writes the hello with which a learner opens each group."""

    def __init__(self, config: Config, tasks: Tasks, resumes: int, max_game_steps: int) -> None:
        self._max_game_steps = max_game_steps
        self._config, self._tasks, self._resumes = config, tasks, resumes
        self.env_options = encode_options(config.env_options)
        self._starts: collections.Counter[int] = collections.Counter()  # By env.

    def make(self, env_ids: range, crosses_network: bool) -> wire.Hello:
        """Each has new seeds, so that a restarted env does not play the same episodes again."""
        config = self._config
        features = {
            messages.EPISODIC_LIFE: config.episodic_life,
            messages.FRAME_STACKS: crosses_network,
            messages.OPTIONS: True,
            messages.PLAYERS: True,
        }
        seeds = [env_seed(config.seed, env, self._resumes, self._starts[env]) for env in env_ids]
        self._starts.update(env_ids)
        return wire.Hello(
            version=messages.VERSION,
            id=secrets.token_hex(16),
            features=[name for name, is_wanted in features.items() if is_wanted],
            env_indices=env_ids,
            seeds=seeds,
            tasks=map(self._tasks.of, env_ids) if len(self._tasks.names) > 1 else (),
            options=self.env_options,
            info_keys=dict.fromkeys(config.info_keys),
            wants_state=STATE_KEY in config.critic_keys,
            max_game_steps=self._max_game_steps,
        )


def encode_options(options: Any) -> bytes:
    try:
        if not isinstance(options, dict):
            raise TypeError(f"they are a {type(options).__name__}")
        check_is_json(options)
        data = json.dumps(from_saved(options)).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Env options must be a dict of plain JSON data ({error}).") from None
    if len(data) > MAX_OPTIONS_BYTES:
        raise UsageError(f"Env options take at most {MAX_OPTIONS_BYTES:,} bytes as JSON.")
    return data if options else b""


class EnvSpaces(NamedTuple):
    """What the envs are like, or one of their players."""

    observation_space: AnySpace
    action_space: AnySpace
    info_shapes: Shapes
    has_lives: bool
    players: tuple[str, ...] = ()  # All that the env has.
    is_wrapped: bool = False  # The env's own observation is one key of the space.
    by_player: tuple["EnvSpaces", ...] = ()  # Of a whole env, whose other fields are the first's.

    def with_actions(self, count: int | None) -> "EnvSpaces":
        """As --num_actions has it."""
        space = self.action_space
        if count is not None and self.players:
            raise UsageError("--num_actions is for single-agent envs. Drop it.")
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
        } | ({"players": list(self.players), "is_wrapped": self.is_wrapped} if self.players else {})

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "EnvSpaces":
        observations, actions = (
            space_from_wire(wire.Space.FromString(saved[name]))
            for name in ("observation", "action")
        )
        shapes = [(key, tuple(shape)) for key, shape in saved["info"].items()]
        players, is_wrapped = tuple(saved.get("players", ())), saved.get("is_wrapped", False)
        return EnvSpaces(observations, actions, shapes, False, players, is_wrapped)

    def __str__(self) -> str:
        if self.by_player:
            return ", ".join(map("{}: {}".format, self.players, self.by_player))
        info = f" with info {dict(self.info_shapes)}" * bool(self.info_shapes)
        return f"{self[:2]}{info}{' and lives' * self.has_lives}"


def read_welcome(reply: wire.Reply, info_keys: Sequence[str]) -> tuple[EnvSpaces, list[Stack]]:
    """Raises ServerFault unless `reply` is a welcome that this learner can use."""
    if not reply.HasField("welcome"):
        raise ServerFault.in_place_of("welcome", reply)
    welcome = reply.welcome
    if welcome.version != messages.VERSION:
        raise ServerFault(
            f"It speaks protocol version {welcome.version} and this learner {messages.VERSION}. "
            "Install the same torchbeast on both.",
            Ending.REFUSAL,
        )
    try:
        if messages.PLAYERS in welcome.features:
            return _read_players(welcome.players), []
        env_spaces = _read_spaces(welcome, info_keys)
        env_spaces = env_spaces._replace(has_lives=messages.EPISODIC_LIFE in welcome.features)
        leaves = flatten_space(env_spaces.observation_space, "observation")[0]
        axes = {stack.leaf: stack.axis for stack in welcome.frame_stacks}
        return env_spaces, [stack_along(leaves, *pair) for pair in sorted(axes.items())]
    # Gymnasium checks some of a space's arguments with assert.
    except (ValueError, TypeError, AssertionError) as error:
        raise ServerFault(f"The server's welcome is malformed: {error}", Ending.REFUSAL) from None


def _read_spaces(message: wire.Welcome | wire.Player, info_keys: Sequence[str]) -> EnvSpaces:
    observations, actions = map(space_from_wire, (message.observation_space, message.action_space))
    shapes = list(zip(info_keys, (tuple(it.sizes) for it in message.info_shapes), strict=True))
    leaves = flatten_space(observations, "observation")[0] + flatten_actions(actions)[0]
    if size_of(leaves + info_leaves(shapes), 1) > messages.MAX_REPLY_BYTES:
        raise ValueError("one env's step would not fit a message")
    return EnvSpaces(observations, actions, shapes, has_lives=False)


def _read_players(players: Sequence[wire.Player]) -> EnvSpaces:
    names = tuple(player.name for player in players)
    if not 1 <= len(set(names)) == len(names) <= MAX_PLAYERS:
        raise ValueError(f"it must have 1 to {MAX_PLAYERS} players, with different names")
    by_player = tuple(
        _read_spaces(it, it.info_keys)._replace(players=names, is_wrapped=it.is_wrapped)
        for it in players
    )
    return by_player[0]._replace(by_player=by_player)


class SpacesVote:
    """Chooses the spaces of most of the servers that have answered by the time of `decide`."""

    def __init__(self) -> None:
        self.env_spaces: EnvSpaces | None = None
        self.vector_size = 1  # Every group must have a multiple of this many envs.
        self._holder = ""
        self._proposals: dict[int, tuple[str, EnvSpaces]] = {}  # By each group's first env.
        self._servers: dict[str, str] = {}  # By each group's name.
        self._is_decided = asyncio.Event()

    def __len__(self) -> int:
        return len(self._proposals)

    def propose(self, env_ids: range, server: str, name: str, env_spaces: EnvSpaces) -> None:
        if self.env_spaces is None:
            self._servers[name] = server
            self._proposals[env_ids.start] = name, env_spaces

    def decide(self, favoured: set[str]) -> list[ServerFault]:
        """The `favoured` servers' votes come first. Returns a refusal for all other spaces."""

        def votes(kind: list[tuple[str, EnvSpaces]]) -> tuple[int, int]:
            servers = {self._servers[name] for name, _ in kind}
            return len(servers & favoured), len(servers)

        proposals = [self._proposals[start] for start in sorted(self._proposals)]
        kinds: list[list[tuple[str, EnvSpaces]]] = []
        for proposal in proposals:
            if same := next((kind for kind in kinds if kind[0][1] == proposal[1]), None):
                same.append(proposal)
            else:
                kinds.append([proposal])
        chosen = max(kinds, key=votes)
        self._holder, self.env_spaces = chosen[0]
        self._proposals.clear()
        self._is_decided.set()
        return [self._refusal(*kind[0]) for kind in kinds if kind is not chosen]

    async def check(self, name: str, env_spaces: EnvSpaces) -> None:
        """Waits for `decide`. Raises ServerFault if that chose other spaces."""
        await self._is_decided.wait()
        if env_spaces != self.env_spaces:
            raise self._refusal(name, env_spaces)

    def _refusal(self, name: str, env_spaces: EnvSpaces) -> ServerFault:
        return ServerFault(
            f"All envs must have the same spaces, but {self._holder} have {self.env_spaces} "
            f"and {name} have {env_spaces}.",
            Ending.REFUSAL,
        )
