"""Each player's every transition reaches its own policy's loss once, in order, and unchanged."""

import collections
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support import games
from support.commands import needs_native_grpc
from support.games import FIELDS, PLAYERS, Abrupt, InTurn, Together, Uneven
from support.serving import serving

import torchbeast

pytestmark = pytest.mark.plain

Row = collections.namedtuple("Row", FIELDS)
POLICY_OF = {0: 3, 1: 3, 2: 4}  # The ants' has three actions, and the bee's four.


class Recorder(torchbeast.Agent):
    """Its state counts an episode's rows. Its extras show that, and the age of its weights."""

    def __init__(self, observation_space, action_space, config, folder):
        super().__init__(observation_space, action_space, config)
        self.logits = torch.nn.Parameter(torch.zeros(action_space.n))
        self.register_buffer("age", torch.tensor(0))
        self._folder = Path(folder)

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def forward(self, step, state):
        counts, state = torchbeast.unroll(
            lambda _, count: (count, count + 1), step.reward, step.first, state, torch.zeros(1)
        )
        policy = torchbeast.Categorical(self.logits.expand(*step.first.shape, -1))
        return torchbeast.Output(policy, 0 * counts, (counts, self.age.expand_as(counts))), state

    def loss(self, rollout):
        name = f"{int(self.age):05}-{len(self.logits)}-{os.getpid()}.pt"
        torch.save(rollout, self._folder / name)
        self.age += 1
        return super().loss(rollout)


@pytest.fixture
def play(small, tmp_path):
    def run(env, **settings):
        (folder := tmp_path / "rollouts").mkdir()
        settings = small | {"total_steps": 1500, "agent_kwargs": {"folder": str(folder)}} | settings
        result = torchbeast.train(env, Recorder, **settings)
        return result, episodes_in(folder)

    return run


def episodes_in(folder):
    """Checks every step, and returns the rows of each seat's episodes."""
    episodes, last_rows = collections.defaultdict(list), {}
    for path in sorted(folder.iterdir()):
        rollout = torch.load(path, weights_only=False)
        for at, env in enumerate(rollout.env_id.tolist()):
            column = rollout.columns([at])
            if env < 0:
                assert not column.valid.any()
                continue
            rows = [Row(*it[: len(FIELDS)]) for it in column.steps.observation[:, 0].int().tolist()]
            seat = env, rows[0].player
            assert {(row.env, row.player) for row in rows} == {seat}
            assert POLICY_OF[seat[1]] == int(path.name.split("-")[1])
            if seat in last_rows:
                assert rows[0] == last_rows[seat]
            else:
                episodes[seat].append(rows[:1])
            last_rows[seat] = rows[-1]
            check_column(column, rows, episodes[seat])
    return episodes


def check_column(column, rows, episodes):
    steps, (counts, ages) = column.steps, column.extras
    assert (steps.player == rows[0].player).all()
    assert steps.first[:, 0].tolist() == [row.turn == 0 for row in rows]
    assert counts[:, 0].tolist() == [row.turn for row in rows]
    assert steps.first[0] or column.state == rows[0].turn
    # A snapshot's weights are older than any that the learner has published since.
    assert torch.equal(ages[:-1], column.policy_version)
    for t, (row, after) in enumerate(itertools.pairwise(rows)):
        assert column.valid[t] == (after.turn > 0)
        if after.turn == 0:
            assert steps.reward[t + 1] == 0
            episodes.append([after])
            continue
        assert after[:5] == (*row[:4], row.turn + 1)
        assert steps.reward[t + 1] == after.earned - row.earned > 0
        assert column.action[t] == steps.last_action[t + 1] == after.action
        assert column.terminated[t] == after.terminated
        episodes[-1].append(after)


def earned_by(player, game):
    first = games.ARRIVAL + 1 if player == 2 else 1
    last = games.DEATH if player == 1 and game % 2 == 0 else games.LENGTH
    return sum(time + 10 * player for time in range(first, last + 1))


def count_cut(episodes, has_every_game=True):
    """Checks how all episodes end. Returns the number that have no end, but for the last ones."""
    assert set(episodes) == set(itertools.product(range(4), range(3)))
    cut = 0
    for (_, player), own in episodes.items():
        assert len(own) > 4
        for rows, following in itertools.pairwise(own):
            last, start = rows[-1], following[0]
            if not (last.terminated or last.truncated):
                cut += 1
                assert start.build != last.build
                continue
            dies = player == 1 and last.game % 2 == 0
            assert (last.terminated, last.truncated) == (
                dies or last.game % 3 != 0,
                not dies and last.game % 3 == 0,
            )
            assert last.earned == earned_by(player, last.game)
            if start.build == last.build:
                assert start.game == last.game + 1 if has_every_game else start.game > last.game
    return cut


@pytest.mark.parametrize("env", [Together, InTurn])
@pytest.mark.parametrize(
    "link",
    [
        "in-process",
        "shared memory",
        "grpcio",
        pytest.param("native gRPC", marks=needs_native_grpc),
    ],
)
def test_on_every_link(play, monkeypatch, env, link):
    if link == "grpcio":
        monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", "OFF")
    transport = "grpc" if "grpc" in link.lower() else "auto"
    result, episodes = play(env, num_servers=int(link != "in-process"), transport=transport)
    assert f"link {link}" in (result.run_dir / "out.log").read_text()
    assert count_cut(episodes) == 0

    every_episode = [rows for own in episodes.values() for rows in own]
    assert result.metrics["step"] == sum(len(rows) - 1 for rows in every_episode)
    ended = [rows[-1] for rows in every_episode if rows[-1].terminated or rows[-1].truncated]
    logs = torchbeast.read_logs(result.run_dir)
    assert result.metrics["total_episodes"] == len(ended)
    for policy, players in ("ant", (0, 1)), ("bee", (2,)):
        counts, means = logs[f"episodes/{policy}"], logs[f"mean_episode_return/{policy}"]
        total = sum(count * mean for count, mean in zip(counts, means, strict=True) if count)
        assert total == pytest.approx(sum(row.earned for row in ended if row.player in players))


def test_on_a_remote_server(play):
    with serving(InTurn) as address:
        _, episodes = play(None, env_servers=[address], num_servers=None)
    assert count_cut(episodes) == 0


@pytest.mark.parametrize("env", [Together, InTurn])
@pytest.mark.parametrize("fault", ["kill_once", "fail_once"])
def test_a_fault_cuts_only_the_episodes_under_way(play, tmp_path, env, fault):
    result, episodes = play(env, num_servers=1, env_kwargs={fault: str(tmp_path / "flag")})
    assert result.metrics["server_faults" if fault == "kill_once" else "env_faults"] == 1
    # The env broke in an even game, after ant_1's death.
    assert 2 <= count_cut(episodes) == result.metrics["lost_episodes"]
    assert result.metrics["lost_episodes"] <= (len(PLAYERS) * 4 if fault == "kill_once" else 2)


@pytest.mark.parametrize("env", [Together, InTurn])
def test_no_row_of_a_snapshot_reaches_a_loss(play, env):
    result, episodes = play(env, self_play=True, snapshot_interval=100, total_steps=2500)
    assert count_cut(episodes, has_every_game=False) == 0
    for own in episodes.values():
        # Half of the games are against a snapshot, which has this seat in half of those.
        assert len(own) == pytest.approx(0.75 * (own[-1][0].game + 1), abs=1.5)
    assert len(list((result.run_dir / "snapshots").iterdir())) == 16


@pytest.mark.slow
@pytest.mark.parametrize(("env", "self_play"), [(Together, False), (InTurn, True)])
def test_with_two_learners(play, env, self_play):
    result, episodes = play(env, num_learners=2, batch_size=2, self_play=self_play)
    assert count_cut(episodes, has_every_game=not self_play) == 0
    steps = sum(len(rows) - 1 for own in episodes.values() for rows in own)
    assert result.metrics["step"] == steps
    assert set(result.agent) == {"ant", "bee"}


@pytest.mark.slow
def test_a_learner_that_lacks_a_player_holds_up_no_policy(small):
    settings = small | {"num_learners": 2, "batch_size": 4, "policies": "separate"}
    result = torchbeast.train(Uneven, **settings, total_steps=400, learning_rate=0)
    policies = torch.load(result.run_dir / "model.tar")["policies"]
    assert policies["right"]["rollouts"] >= policies["left"]["rollouts"] / 3
    entropy = torchbeast.read_logs(result.run_dir)["entropy/right"]
    assert np.nanmin(entropy) > 0.9  # Of three even choices, 1.1.


def test_players_who_are_dropped_at_the_end_get_their_last_rewards(make_learner):
    with make_learner(Abrupt, policies="separate", total_steps=300) as learner:
        rollouts = [it for it in learner.rollouts() if it.policy == "ant_0"]
    assert learner.metrics["mean_return_100/ant_0"] == earned_by(0, 0)
    joined = torchbeast.Rollout.cat(rollouts)
    is_last, game = joined.valid[:-1] & ~joined.valid[1:], joined.steps.observation[1:-1, :, 2]
    assert torch.equal(joined.terminated[:-1][is_last], game[is_last] % 3 != 0)
