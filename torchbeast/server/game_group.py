"""A group of envs with players. A reply has a block for each player, and says who has a row."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.games import Game, Row
from torchbeast.envs.members import Members
from torchbeast.envs.spaces import (
    MASK_KEY,
    OWN_KEY,
    STATE_KEY,
    AnySpace,
    choices_of,
    flatten_actions,
    holdable_part,
)
from torchbeast.envs.steppers import Options
from torchbeast.envs.values import (
    ActionFormat,
    Complaints,
    Info,
    InfoFormat,
    ObservationFormat,
    find_non_finite,
)
from torchbeast.errors import EnvError, UsageError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.protocol.messages import GamesWriter, PlayerBlock, fault_text, space_to_wire
from torchbeast.server.group import Failures, replace_each


class GameGroup:
    """As `Group`. A game that has ended is reset at the next step."""

    def __init__(self, hello: wire.Hello, members: Members) -> None:
        if messages.PLAYERS not in hello.features:
            raise UsageError("This env has players, which its learner is too old for. Upgrade it.")
        self._env_indices, self._members = list(hello.env_indices), members
        self._size = size = len(self._env_indices)
        self._options, self._max_steps = Options(hello.options), hello.max_game_steps
        # The first rows show the shapes of `info`, so they cannot go straight into a reply.
        self._first_rows = [self._copied_reset(env) for env in range(size)]
        games = [members.game_at(env) for env in range(size)]
        infos = [game.first_infos() for game in games]
        state_space = _state_space_of(games[0]) if hello.wants_state else None
        self._players = [
            _Player(name, *members.spaces[number], state_space, size)
            for number, name in enumerate(games[0].players)
        ]
        everyone = [info for of_env in infos for info in of_env]
        for number, player in enumerate(self._players):
            player.choose_infos(hello.info_keys, [of_env[number] for of_env in infos] + everyone)
        self._needs_state = any(player.gets_state for player in self._players)
        self._leaves = [
            player.observations.leaves + player.infos.leaves for player in self._players
        ]
        self.actions_size = sum(player.actions.size for player in self._players)
        self.max_reply_size = messages.max_games_reply_size(self._leaves, size)

    def welcome(self) -> wire.Welcome:
        players = [player.to_wire() for player in self._players]
        return wire.Welcome(features=[messages.PLAYERS], players=players)

    def first_reply(self, buffer: memoryview) -> memoryview:
        """`buffer` holds `max_reply_size` zero bytes."""
        self._writer = GamesWriter(buffer, self._leaves, self._size)
        self._episodes: dict[int, tuple[float, int]] = {}  # By seat.
        self._owes_reset = [False] * self._size
        self._writer.begins[:] = True
        failures: Failures = {}
        for env, rows in enumerate(self._first_rows):
            self._write_all(env, rows, "reset", failures)
        del self._first_rows
        self._raise_any(failures)
        self._write_events()
        return self._writer.reply

    def step(self, action_bytes: bytes | memoryview) -> memoryview:
        """Replaces the envs that fail. Raises EnvError if a replacement fails too."""
        actions = self._read_actions(memoryview(action_bytes))
        self._writer.clear()
        self._episodes.clear()
        failures: Failures = {}
        for env in range(self._size):
            game = self._members.game_at(env)
            if self._owes_reset[env]:
                self._writer.begins[env] = True
                self._write_all(env, game.reset(**self._options.arguments()), "reset", failures)
            else:
                rows = game.step({player: actions[player][env] for player in game.movers})
                self._write_all(env, rows, "step", failures)
        self._find_bad_values(failures)
        reasons = {env: fault_text(error) for env, error in failures.items()}
        if reasons:
            replace_each(reasons, self._rebuild)
        self._write_events()
        if reasons:
            self._writer.add_replacements(reasons)
        return self._writer.reply

    def last_reply(self) -> bytes:
        return bytes(self._writer.reply)

    def _read_actions(self, request: memoryview) -> list[list[Any]]:
        """By player, then env."""
        if (data := messages.read_options_event(request[self.actions_size :])) is not None:
            self._options.set(data)
        elif len(request) != self.actions_size:
            raise UsageError(f"got {len(request)} bytes of actions, not {self.actions_size}")
        actions = []
        for player in self._players:
            own, request = request[: player.actions.size], request[player.actions.size :]
            actions.append(list(player.actions.for_each_env(player.actions.read(own))))
        return actions

    def _seeded_reset(self, env: int) -> Iterable[Row]:
        seed = self._members.seeds[env]
        return self._members.game_at(env).reset(seed=seed, **self._options.arguments())

    def _copied_reset(self, env: int) -> list[Row]:
        try:
            return [copy.deepcopy(row) for row in self._seeded_reset(env)]
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, [self._env_indices[env]], "reset") from error

    def _write_all(self, env: int, rows: Iterable[Row], method: str, failures: Failures) -> None:
        state = None
        try:
            for row in rows:
                if self._needs_state and state is None:
                    state = self._members.game_at(env).env.state()
                self._players[row.player].write(row, state, self._writer.blocks[row.player], env)
                if row.episode:
                    self._episodes[row.player * self._size + env] = row.episode
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            failures[env] = env_raised(error, [self._env_indices[env]], method)

    def _find_bad_values(self, failures: Failures) -> None:
        for player, block in zip(self._players, self._writer.blocks, strict=True):
            for env, words in player.find_bad(block):
                words = f"env {self._env_indices[env]} gave {player.name} a value for {words}"
                failures.setdefault(env, EnvError(words))

    def _raise_any(self, failures: Failures) -> None:
        self._find_bad_values(failures)
        if failures:
            raise failures[min(failures)]

    def _rebuild(self, env: int) -> None:
        self._writer.erase(env)
        self._episodes = {at: it for at, it in self._episodes.items() if at % self._size != env}
        self._members.remake(env)
        self._writer.begins[env] = True
        failures: Failures = {}
        self._write_all(env, self._seeded_reset(env), "reset", failures)
        self._find_bad_values(failures)
        if env in failures:
            raise failures[env]

    def _write_events(self) -> None:
        if self._episodes:
            seats = sorted(self._episodes)
            returns, lengths = zip(*map(self._episodes.get, seats), strict=True)
            self._writer.add_episodes(np.array(seats), np.array(returns), np.array(lengths))
        games = [self._members.game_at(env) for env in range(self._size)]
        self._owes_reset = [it.is_over or 0 < self._max_steps <= it.length for it in games]
        if ended := [game for game, is_due in zip(games, self._owes_reset, strict=True) if is_due]:
            results = [(game.returns_so_far(), game.length, not game.is_over) for game in ended]
            self._writer.add_games(np.flatnonzero(self._owes_reset), results)


class _Player:
    """How one player's values are laid out, for all envs of the group."""

    def __init__(
        self,
        name: str,
        observation_space: AnySpace,
        action_space: AnySpace,
        state_space: AnySpace | None,
        size: int,
    ) -> None:
        self.name, self._action_space = name, action_space
        is_dict = isinstance(observation_space, spaces.Dict)
        parts = dict(observation_space) if is_dict else {OWN_KEY: observation_space}  # type: ignore[call-overload]
        self.gets_state = state_space is not None and STATE_KEY not in parts
        self._is_wrapped = self.gets_state and not is_dict
        if state_space is not None and self.gets_state:
            observation_space = spaces.Dict([*parts.items(), (STATE_KEY, state_space)])
        self._observation_space = observation_space
        self.observations = ObservationFormat(observation_space)
        self.actions = ActionFormat(action_space, size)
        self._has_own_mask = MASK_KEY in parts

    def choose_infos(self, keys: Sequence[str], at_reset: list[Info]) -> None:
        """A mask in anyone's `info` needs no flag. A row that lacks it allows every choice."""
        leaves = [leaf for leaf in flatten_actions(self._action_space)[0] if leaf.is_choice]
        width = sum(int(choices_of(leaf.space)[1].sum()) for leaf in leaves)
        is_masked = MASK_KEY in keys or any(MASK_KEY in info for info in at_reset)
        self._usual_info = {}
        if is_masked and width and not self._has_own_mask:
            self._usual_info = {MASK_KEY: np.ones(width)}
        every_key = list(dict.fromkeys([*keys, *self._usual_info]))
        self.infos = InfoFormat(every_key, [self._usual_info, *at_reset])

    def write(self, row: Row, state: Any, block: PlayerBlock, env: int) -> None:
        block.has_row[env], block.reward[env], block.first[env] = True, row.reward, row.first
        block.terminated[env], block.truncated[env] = row.terminated, row.truncated
        count, observation = len(self.observations.leaves), row.observation
        # With none, the block still holds the player's last one.
        if observation is not None:
            if self.gets_state:
                own = {OWN_KEY: observation} if self._is_wrapped else observation
                observation = {**own, STATE_KEY: state}
            self.observations.write(observation, block.leaves[:count], env)
        if self.infos.keys:
            given = {key: it for key in self.infos.keys if (it := row.info.get(key)) is not None}
            self.infos.write(self._usual_info | given, block.leaves[count:], env)

    def find_bad(self, block: PlayerBlock) -> Complaints:
        count = len(self.observations.leaves)
        self.infos.drop_non_finite(block.leaves[count:])
        found = self.observations.find_bad(block.leaves[:count])
        found += find_non_finite("reward", block.reward)
        return [(env, words) for env, words in found if block.has_row[env]]

    def to_wire(self) -> wire.Player:
        return wire.Player(
            name=self.name,
            observation_space=space_to_wire(self._observation_space),
            action_space=space_to_wire(self._action_space),
            info_keys=self.infos.keys,
            info_shapes=[wire.Shape(sizes=shape) for _, shape in self.infos.shapes],
            is_wrapped=self._is_wrapped,
        )


def _state_space_of(game: Game) -> AnySpace | None:
    """None if the env has no `state`. PettingZoo does not ask that its space be declared."""
    if (space := getattr(game.env, "state_space", None)) is not None:
        return holdable_part(space)[0]
    try:
        return spaces.Box(-np.inf, np.inf, np.shape(game.env.state()), np.float32)
    except NotImplementedError:
        return None
