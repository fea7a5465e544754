"""An env that fails on cue, and a check of all that it sends. Servers import this: no torch."""

import contextlib
import math
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

LENGTH = 7
RETURN = float(sum(range(LENGTH + 1)))


class Traced(gymnasium.Env):
    """Observes (env index, life, steps in this life, t, last action). A life is its first seed.

    A file named INDEX in `cues` is consumed, and makes that env fail in the way that it holds.
    With `tallies`, it keeps the number of its steps in a file there.
    """

    observation_space = spaces.Box(0, 2**31, (5,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, env_index=0, cues=None, tallies=None, delay=0.0):
        self.env_index, self.delay, self.tallies = env_index, delay, tallies
        self.cue = cues and Path(cues, str(env_index))
        self.life, self.steps, self.tally = None, 0, None

    def reset(self, *, seed=None, options=None):
        if self.life is None:
            self.life = seed
            if self.tallies:
                name = Path(self.tallies, f"{self.env_index}-{seed}")
                self.tally = os.open(name, os.O_CREAT | os.O_WRONLY)
        elif self.take_cue("reset"):
            raise ZeroDivisionError("boom in reset")
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.tally:
            os.pwrite(self.tally, self.steps.to_bytes(8), 0)
        observation, reward = self.observe(action), float(self.t)
        match self.take_cue("step", "shape", "nan_reward", "nan_observation", "hang", "exit"):
            case "step":
                raise ZeroDivisionError("boom in step ☃")
            case "shape":
                observation = observation[:1]
            case "nan_reward":
                reward = math.nan
            case "nan_observation":
                observation[2] = math.nan
            case "hang":
                time.sleep(10**6)
            case "exit":
                os._exit(3)
        return observation, reward, self.t == LENGTH, False, {}

    def close(self):
        if self.tally:
            os.close(self.tally)

    def observe(self, action):
        return np.array([self.env_index, self.life, self.steps, self.t, action], np.float64)

    def take_cue(self, *kinds):
        with contextlib.suppress(FileNotFoundError):
            if self.cue and (kind := self.cue.read_text()) in kinds:
                self.cue.unlink()
                return kind
        return None


class Ledger:
    """Asserts that each transition took place, and comes once and in order."""

    def __init__(self):
        self.lives = defaultdict(list)  # By env.
        self.steps = Counter()  # By env and life.
        self._last_rows = {}

    def add(self, rollout):
        rows, last_action, reward, first = (
            leaf.transpose(0, 1).tolist() for leaf in rollout.steps[:4]
        )
        action, valid, ends = (
            x.T.tolist() for x in (rollout.action, rollout.valid, rollout.terminated)
        )
        for b, env in enumerate(rollout.env_id.tolist()):
            if env not in self._last_rows:
                self._begin_life(env, rows[b][0])
            assert rows[b][0] == self._last_rows.get(env, rows[b][0])
            self._last_rows[env] = rows[b][-1]
            for t, (before, after) in enumerate(zip(rows[b], rows[b][1:], strict=False)):
                _, life, steps, at, _ = before
                found = last_action[b][t + 1], reward[b][t + 1], first[b][t + 1], ends[b][t]
                if valid[b][t]:
                    assert after == [env, life, steps + 1, at + 1, action[b][t]]
                    assert found == (action[b][t], at + 1, False, at + 1 == LENGTH)
                    self.steps[env, int(life)] += 1
                    continue
                assert found == (0, 0, True, False)
                if after[1] == life:
                    assert (at, after) == (LENGTH, [env, life, steps, 0, 0])
                else:
                    self._begin_life(env, after)

    def follow(self, learner, condition, seconds=120):
        """Checks and learns from rollouts until `condition()` holds."""
        deadline = time.monotonic() + seconds
        for rollout in learner.rollouts():
            self.add(rollout)
            learner.update(rollout)
            if condition():
                return
            assert time.monotonic() < deadline, "the condition never came true"
        raise AssertionError("the run ended")

    def has_stepped(self, envs, lives=1):
        """Whether each env has had that many lives, and has got somewhere in the last."""
        return all(
            len(self.lives[env]) >= lives and self.steps[env, self.lives[env][-1]] > 20
            for env in envs
        )

    def _begin_life(self, env, row):
        assert row == [env, row[1], 0, 0, 0]
        assert row[1] not in self.lives[env]
        self.lives[env].append(int(row[1]))
