import signal
from unittest import mock

import hypothesis
import psutil
import pytest

import torchbeast
from torchbeast import _core

pytest.register_assert_rewrite("support")

# A shell starts a background job with Ctrl-C ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """Keeps the default --savedir out of the real home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(autouse=True)
def same_ctrl_c_handler():
    """One that a test left behind would break a later test."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    assert signal.signal(signal.SIGINT, handler) == handler


@pytest.fixture(params=_core.InstructionSet.__members__)
def each_instruction_set(request):
    chosen = getattr(_core.InstructionSet, request.param)
    if chosen.value > _core.WIDEST_INSTRUCTION_SET.value:
        pytest.skip(f"no {request.param}")
    _core.use_instruction_set(chosen)
    yield
    _core.use_instruction_set(_core.WIDEST_INSTRUCTION_SET)


@pytest.fixture(scope="module")
def on_any_processor():
    """Has layers take their kernels, even where those would be slow."""
    from torchbeast.fast import guards
    from torchbeast.learning import compute

    with mock.patch.object(guards, "HAS_WIDE_VECTORS", True), compute.threads(1):
        yield


@pytest.fixture
def children():
    """Lists this test's child processes. Libraries keep helpers from earlier tests."""
    earlier = psutil.Process().children()
    return lambda: [child for child in psutil.Process().children() if child not in earlier]


@pytest.fixture
def small(tmp_path, request):
    """The settings of a small run on the CPU, with its envs in this process."""
    return {
        **({"preset": "default"} if request.node.get_closest_marker("plain") else {}),
        "savedir": tmp_path / "runs",
        "num_servers": 0,
        "num_actors": 4,
        "batch_size": 3,
        "unroll_length": 5,
        "seed": 0,
        "disable_cuda": True,
    }


@pytest.fixture
def make_learner(small):
    def make(env, agent=None, **settings):
        return torchbeast.Learner(env, agent, torchbeast.Config(**small | settings))

    return make


@pytest.fixture
def run_dir(tmp_path):
    """Of --xpid run, under the default --savedir."""
    return tmp_path / "logs" / "torchbeast" / "run"
