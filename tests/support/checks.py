"""Reads rollouts and logs back into plain values."""

import csv
import itertools
from collections import defaultdict
from typing import NamedTuple

from support.envs import episode_length


class Transition(NamedTuple):
    before: tuple  # A counter env's (env index, episode, t).
    after: tuple
    reward: float
    terminated: bool


def take(learner, count):
    return [rollout.to("cpu") for rollout in itertools.islice(learner.rollouts(), count)]


def transitions_by_env(rollouts):
    """The valid transitions of counter envs. Asserts all that must hold between rows."""
    found, last_rows = defaultdict(list), {}
    for rollout in rollouts:
        for b, env in enumerate(rollout.env_id.tolist()):
            rows, last_action, reward, first = (leaf[:, b].tolist() for leaf in rollout.steps[:4])
            assert rows[0] == last_rows.get(env, [env, 0, 0, 0])
            last_rows[env] = rows[-1]
            assert first == [row[2] == 0 for row in rows]
            for t, action in enumerate(rollout.action[:, b].tolist()):
                terminated = bool(rollout.terminated[t, b])
                if rollout.valid[t, b]:
                    assert rows[t + 1][3] == last_action[t + 1] == action
                    before, after = tuple(rows[t][:3]), tuple(rows[t + 1][:3])
                    found[env].append(Transition(before, after, reward[t + 1], terminated))
                else:
                    assert first[t + 1]
                    assert (reward[t + 1], last_action[t + 1], terminated) == (0, 0, False)
    return found


def expected_transitions(env, length=7, reward_every=1):
    for episode in itertools.count():
        end = episode_length(length, env, episode)
        for t in range(1, end + 1):
            reward, terminated = float(t % reward_every == 0), t == end and episode % 2 == 0
            yield Transition((env, episode, t - 1), (env, episode, t), reward, terminated)


def assert_exact(rollouts, **env_kwargs):
    """Every transition of each counter env is there once, in order. Returns them."""
    found = transitions_by_env(rollouts)
    assert found
    for env, transitions in found.items():
        expected = expected_transitions(env, **env_kwargs)
        assert transitions == list(itertools.islice(expected, len(transitions)))
    return found


def take_until_each_env_has(learner, columns):
    """Groups start at different times, so no fixed number of rollouts is sure to hold them all."""
    counts, rollouts = dict.fromkeys(range(learner.config.num_actors), 0), []
    while min(counts.values()) < columns:
        rollouts += take(learner, 1)
        for env in rollouts[-1].env_id.tolist():
            counts[env] += 1
    return rollouts


def read_log(run_dir):
    """As code written for the 2019 files does: the last row of fields.csv names the columns."""
    with (run_dir / "fields.csv").open(newline="") as file:
        *_, columns = csv.reader(file)
    with (run_dir / "logs.csv").open(newline="") as file:
        return list(csv.DictReader((line for line in file if line[0] != "#"), columns))
