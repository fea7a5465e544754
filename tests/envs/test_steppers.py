"""However an env gives its results, the reply holds what NumPy would make of them."""

import collections
import decimal
import gc
import itertools
import subprocess
import sys
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.commands import DEADLINE

from torchbeast import _env_loop
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.members import Members
from torchbeast.errors import EnvError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.server.group import Group


class Disguised(gymnasium.Env):
    def __init__(self, env_index, space, disguise):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.values, self.disguise = values_of(space, env_index), disguise

    def reset(self, *, seed=None, options=None):
        return np.zeros_like(self.values), {}

    def step(self, action):
        return self.disguise(self.values), 0.0, False, False, {}


def values_of(space, env_index):
    values = np.arange(np.prod(space.shape)).reshape(space.shape) + env_index
    return np.asarray(values, space.dtype)


def group_of(env, replaces_envs=False, **kwargs):
    hello = wire.Hello(env_indices=range(3), seeds=range(3))
    members = Members(hello.env_indices, hello.seeds)
    members.build(EnvFactory(env, kwargs), ())
    group = Group(hello, members, replaces_envs)
    group.first_reply(memoryview(bytearray(group.max_reply_size)))
    return group


def observed(space, disguise):
    group = group_of(Disguised, space=space, disguise=disguise)
    group.step(bytes(group.actions_size))
    return group.writer.leaves[0]


@pytest.mark.parametrize(
    "dtype",
    [np.float16, np.float32, np.float64, np.uint8, np.int64, np.dtype("f4").newbyteorder("<")],
)
@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
def test_an_observation_is_converted_and_not_reinterpreted(shape, dtype):
    space = spaces.Box(0, 99, shape, dtype)
    for disguise in (
        lambda values: values,
        lambda values: values.tolist(),
        lambda values: values.astype(np.int32),
        lambda values: values.astype(values.dtype.newbyteorder()),
        lambda values: np.stack([values, values + 1], -1)[..., 0],
    ):
        expected = [values_of(space, index) for index in range(3)]
        np.testing.assert_array_equal(observed(space, disguise), expected)


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
@pytest.mark.parametrize("disguise", [lambda x: x[:1], lambda x: x[None], lambda _: None])
def test_an_observation_of_another_shape_is_refused(shape, disguise):
    with pytest.raises(EnvError, match="but its space says shape"):
        observed(spaces.Box(0, 99, shape), disguise)


class Scripted(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(2)

    def __init__(self, env_index, result_of):
        self.seen, self.result_of = np.float32([env_index, 7]), result_of

    def reset(self, *, seed=None, options=None):
        return self.seen + 1, {}

    def step(self, action):
        return self.result_of(self.seen)


def replies(result_of):
    """Of three steps, or the error."""
    group = group_of(Scripted, result_of=result_of)
    try:
        return [bytes(group.step(bytes(group.actions_size))) for _ in range(3)]
    except EnvError as error:
        return str(error)


def test_the_native_shortcut_gives_the_replies_and_errors_of_python(monkeypatch):
    rewards = [1.5, -2, True, np.float16(3), np.int8(4), np.array(5.0), decimal.Decimal("0.5")]
    rewards += [np.ones(1), np.ones(2), [1.0], "6", "six", None, 1j, 10**400, float("inf")]
    ends = [False, True, 0, 2, None, np.True_, np.zeros(1, bool), np.zeros(2, bool)]
    tails = [(reward, False, False, {}) for reward in rewards]
    tails += [(1.0, *flags, {}) for flags in itertools.product(ends, ends)]
    tails += [(1.0, False, {}), (1.0, False, False, {}, None)]
    named = collections.namedtuple("Result", "a b c d e")
    cases = [lambda seen, tail=tail: (seen, *tail) for tail in tails]
    cases += [lambda seen: [seen, 1, 0, 1, {}], lambda seen: named(seen, 1, 1, 0, {})]
    cases += [lambda seen: (np.ma.masked_array(seen), 1, 0, 0, {}), lambda _: None]

    ours = [replies(case) for case in cases]
    step_each = _env_loop.step_each
    monkeypatch.setattr(_env_loop, "step_each", lambda *a: step_each(*a[:7], False, *a[8:]))
    assert ours == [replies(case) for case in cases]
    assert {type(outcome) for outcome in ours} == {list, str}


def test_a_usual_result_is_written_without_python(monkeypatch):
    group = group_of(Scripted, result_of=lambda seen: (seen, 2.0, False, np.True_, {}))
    monkeypatch.delattr(type(group._observations), "write")
    group.step(bytes(group.actions_size))
    assert group.writer.leaves[0].tolist() == [[0, 7], [1, 7], [2, 7]]
    assert group.writer.reward.tolist() == [2] * 3
    assert (group.writer.terminated.any(), group.writer.truncated.all()) == (False, True)


def test_the_traceback_of_a_step_begins_in_the_env():
    text = replies(lambda seen: 1 / 0)
    assert text.startswith("env 0 failed in step:")
    assert text.endswith("division by zero")
    assert [line.split()[-1] for line in text.splitlines() if "File" in line] == [
        "step",
        "<lambda>",
    ]


def test_a_step_keeps_no_reference():
    seen = np.zeros(2, np.float32)
    results = [(seen, 1.0, False, False, {}), [seen, 1.0, False, False, {}]]
    turns = itertools.cycle(results)
    group = group_of(Scripted, result_of=lambda _: next(turns))
    counts = []
    for _ in range(2):
        group.step(bytes(group.actions_size))
        counts.append([sys.getrefcount(value) for value in (seen, *results)])
    assert counts[0] == counts[1]


def test_a_failed_env_is_freed_without_a_collection(request):
    alive = weakref.WeakSet()

    def failing(env_index):
        alive.add(env := Scripted(env_index, lambda _: 1 / 0))
        return env

    request.addfinalizer(gc.enable)
    gc.disable()
    group = group_of(failing, replaces_envs=True)
    for _ in range(5):
        group.step(bytes(group.actions_size))
    assert 3 <= len(alive) <= 6


def test_a_ctrl_c_while_a_reward_is_read_is_not_lost():
    interrupts = [KeyboardInterrupt]

    class Reward:
        def __float__(self):
            if interrupts:
                raise interrupts.pop()
            return 1.0

    with pytest.raises(KeyboardInterrupt):
        replies(lambda seen: (seen, Reward(), False, False, {}))


EXIT_IN_A_STEP = """
import threading, time, types
import numpy as np
from torchbeast._env_loop import step_each

class LastOut:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

def step(action):
    is_stepping.set()
    while True:
        time.sleep(0.001)

is_stepping, env = threading.Event(), types.SimpleNamespace(step=step)
flags, values = np.zeros(1, bool), np.zeros(1)
arguments = (env,), (0,), flags, values, flags, flags, values, True, print, print, print
threading.Thread(target=step_each, args=arguments, daemon=True).start()
is_stepping.wait()
time.last_out = LastOut()
"""


def test_a_program_exits_cleanly_while_an_env_is_in_its_step():
    command = [sys.executable, "-c", EXIT_IN_A_STEP]
    done = subprocess.run(command, capture_output=True, timeout=DEADLINE, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
