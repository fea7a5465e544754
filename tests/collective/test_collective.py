"""Every operation of a group, on real processes, against NumPy."""

import time

import numpy as np
import optree
import pytest
import torch
from support.ranks import on_ranks, set_ups

import torchbeast
from torchbeast import collective

OPS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
BEYOND_FLOAT64 = 2**60 + 1


def sample(seed, rows=5):
    random = np.random.default_rng(seed)
    return {
        "float": random.normal(size=(2, rows)).astype(np.float32).T,
        "inner": (random.normal(size=rows), [BEYOND_FLOAT64 + random.integers(9, size=rows)]),
        "bytes": random.integers(200, 256, size=(rows, 3), dtype=np.uint8),
        "flags": random.random(rows) < 0.5,
        "half": random.integers(9, size=rows).astype(np.float16),
        "empty": np.zeros((0, 2), np.float32),
    }


def perform_all(rendezvous, backend, device):
    with collective.join(backend, rendezvous) as group:
        assert collective.world() is group
        return perform_on(group, device)


def perform_on(group, device):
    def tensors(*arguments):
        return optree.tree_map(lambda x: torch.from_numpy(x).to(device), sample(*arguments))

    rank, size, ours = group.rank, group.size, tensors(group.rank)
    calls = {
        **{f"all_reduce {op}": (group.all_reduce, ours, op) for op in OPS},
        **{f"reduce {op}": (group.reduce, ours, op, size - 1) for op in OPS},
        **{f"reduce_scatter {op}": (group.reduce_scatter, ours, op) for op in OPS},
        "scarce rows": (group.reduce_scatter, tensors(rank, 1)),
        "scalar": (group.all_reduce, torch.tensor(1.0 + rank, dtype=torch.bfloat16, device=device)),
        "broadcast": (group.broadcast, ours, size - 1),
        "all_gather": (group.all_gather, tensors(rank, 2 * rank)),
        "all_to_all": (group.all_to_all, [tensors(10 * rank + r, rank + r) for r in range(size)]),
        "nothing": (group.all_gather, {}),
    }
    blocking = {name: function(*arguments) for name, (function, *arguments) in calls.items()}
    handles = {name: call[0](*call[1:], async_op=True) for name, call in calls.items()}
    results = {
        "blocking": blocking,
        "async": {name: handle.wait() for name, handle in reversed(handles.items())},
        "argument": ours,
    }
    if size > 1 and rank == 0:
        group.send(ours, 1)
        results["received"] = group.recv(ours, 1, async_op=True).wait()
    elif rank == 1:
        results["received"] = group.recv(ours, 0)
        group.send(ours, 0, async_op=True).wait()
    parity = group.subgroup(f"parity {rank % 2}")
    assert group.subgroup(f"parity {rank % 2}") is parity
    results["subgroup"] = parity.broadcast(parity.all_reduce(ours), parity.size - 1)
    assert all(leaf.device.type == device for leaf in optree.tree_leaves(results))

    results = optree.tree_map(lambda x: x.cpu() if x.dim() == 0 else x.cpu().numpy(), results)
    time.sleep(0.1 * rank)
    arrived = time.monotonic()
    group.barrier()
    return results | {"barrier": (arrived, time.monotonic()), "place": (parity.rank, parity.size)}


@pytest.fixture(scope="module", params=[pytest.param(None, id="alone"), *set_ups(1, 3)])
def results(request):
    if request.param is None:
        return [perform_on(collective.world(), "cpu")]
    backend, device, size = request.param
    return on_ranks(size, perform_all, backend, device)


@pytest.fixture(params=["blocking", "async"])
def answers(request, results):
    return [result[request.param] for result in results]


def assert_same(found, expected):
    def compare(ours, theirs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=8 * np.finfo(ours.dtype).eps, atol=1e-6)
        else:
            np.testing.assert_array_equal(ours, theirs)

    optree.tree_map(compare, found, expected)


def reduced(op, ranks, rows=5):
    def reduce(*leaves):
        result = OPS[op](np.stack(leaves), axis=0)
        return result.astype(np.int64) if result.dtype == np.uint64 else result

    return optree.tree_map(reduce, *(sample(rank, rows) for rank in ranks))


def rows_of(nest, rank, size):
    return optree.tree_map(lambda leaf: np.array_split(leaf, size)[rank], nest)


@pytest.mark.parametrize("op", OPS)
def test_reductions(answers, op):
    size = len(answers)
    expected = reduced(op, range(size))
    for rank, answer in enumerate(answers):
        assert_same(answer[f"all_reduce {op}"], expected)
        assert_same(answer[f"reduce {op}"], expected if rank == size - 1 else None)
        assert_same(answer[f"reduce_scatter {op}"], rows_of(expected, rank, size))


def test_scalars_and_fewer_rows_than_ranks(answers):
    size = len(answers)
    for rank, answer in enumerate(answers):
        assert (answer["scalar"].dtype, answer["scalar"]) == (torch.bfloat16, sum(range(size + 1)))
        assert_same(answer["scarce rows"], rows_of(reduced("sum", range(size), 1), rank, size))


def test_moves_of_uneven_sizes(answers):
    ranks = range(len(answers))
    for rank, answer in enumerate(answers):
        assert_same(answer["broadcast"], sample(ranks[-1]))
        assert_same(answer["all_gather"], [sample(r, 2 * r) for r in ranks])
        assert_same(answer["all_to_all"], [sample(10 * r + rank, r + rank) for r in ranks])
        assert answer["nothing"] == [{}] * len(ranks)


def test_pairs_subgroups_and_the_barrier(results):
    for rank, result in enumerate(results):
        assert_same(result["argument"], sample(rank))
        peers = range(rank % 2, len(results), 2)
        assert result["place"] == (rank // 2, len(peers))
        assert_same(result["subgroup"], reduced("sum", peers))
        if len(results) > 1 and rank < 2:
            assert_same(result["received"], sample(1 - rank))
    arrivals, departures = zip(*(result["barrier"] for result in results), strict=True)
    assert max(arrivals) <= min(departures)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda group: group.all_reduce({"a": 1.0}), "not a float. Wrap it"),
        (lambda group: group.all_reduce(torch.ones(1), "avg"), "sum, mean, min, max"),
        (lambda group: group.broadcast(torch.ones(1), 1), "ranks 0 to 0, not 1"),
        (lambda group: group.send(torch.ones(1), 0), "to itself"),
        (lambda group: group.reduce_scatter(torch.tensor(1)), "scalar"),
        (lambda group: group.all_to_all([]), "needs 1 nests"),
    ],
)
def test_a_wrong_argument_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(collective.world())


@pytest.mark.parametrize(
    ("backend", "words"),
    [("hccl", "not in this build of torch, which has .*gloo"), ("glo", r"Did you mean gloo\?")],
)
def test_a_missing_backend_is_named(backend, words):
    with pytest.raises(torchbeast.UsageError, match=words), collective.join(backend):
        pass


def test_a_bad_master_port_is_named(monkeypatch):
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(torchbeast.UsageError, match="MASTER_PORT"), collective.join("gloo"):
        pass


def go_wrong(rendezvous):
    errors = {}

    def attempt(name, act, **options):
        try:
            with collective.join("gloo", rendezvous, **options) as group:
                act(group)
        except (torchbeast.CollectiveError, ZeroDivisionError) as error:
            errors[name] = str(error)
        with collective.join("gloo", rendezvous) as group:
            group.barrier()

    attempt("shape", lambda group: group.all_reduce({"n": torch.ones(2 + group.rank)}), check=True)
    attempt("call", lambda g: g.barrier() if g.rank else g.all_gather(torch.ones(3)), check=True)
    attempt("fine", lambda group: group.all_gather(torch.ones(group.rank)), check=True)
    attempt("raise", lambda group: 1 / 0 if group.rank else group.barrier())
    attempt("leave", lambda group: None if group.rank else group.barrier())
    attempt("late", lambda group: time.sleep(8) if group.rank else group.barrier(), timeout=4)
    return errors


@pytest.mark.slow
def test_a_rank_that_goes_wrong_is_an_error_on_the_others_and_they_can_meet_again():
    first, second = on_ranks(2, go_wrong)
    assert first["shape"] == second["shape"]
    assert "(n: float32[2], sum) on rank 0 but all_reduce(n: float32[3], sum) on" in first["shape"]
    assert "all_gather(float32[*]) on rank 0 but barrier() on rank 1" in second["call"]
    assert "fine" not in first
    assert first["raise"] == "Rank 1 failed with ZeroDivisionError: division by zero"
    assert "Rank 0 lost the others" in first["leave"]
    assert "--collective_timeout (4 s)" in first["late"]
    assert "Timed out" in first["late"]
