"""Several learners give the gradients and weights of one learner on the joined batch."""

import contextlib
import math
import os

import pytest
import torch
import torch.distributed as dist
from support import envs, syncing
from support.ranks import on_ranks, set_ups
from support.syncing import UPDATES, Plain, columns_of, fixed_rollout, weights_of

import torchbeast
from torchbeast import ActorCritic

UNCLIPPED = {"grad_norm_clipping": 1e9}
SMALL_BUCKETS = {"bucket_megabytes": 0.001}
SHARD = {"shard": True}
CLIPPED = {"grad_norm_clipping": 1}
# Settings, and the arguments of update_as_a_learner.
EXACT = {
    "one bucket": (UNCLIPPED, {}),
    "many buckets, checked": (UNCLIPPED | SMALL_BUCKETS | {"check_collectives": True}, {}),
    "sharded": (UNCLIPPED | SHARD, {}),
    "clipped LSTM": (CLIPPED | SMALL_BUCKETS | {"use_lstm": True}, {}),
    "clipped LSTM, sharded": (CLIPPED | SHARD | {"use_lstm": True}, {}),
    "stock Adam, sharded": (SHARD | {"epsilon": 0.01}, {"agent": ActorCritic}),
    "stock RMSprop, sharded": (
        SHARD | {"optimizer": "rmsprop", "epsilon": 0.01},
        {"agent": ActorCritic},
    ),
    "NaN": (SMALL_BUCKETS, {"poisoned": 1}),
    "NaN, sharded": (SHARD, {"poisoned": 1}),
    "sharded on hosts of two": (CLIPPED | SHARD, {"hosts": 2}),
}
BFLOAT16 = UNCLIPPED | {"sync_dtype": "bfloat16"}
INEXACT = {
    "bfloat16": (BFLOAT16, {}),
    "bfloat16, sharded": (BFLOAT16 | SHARD, {}),
    "local": ({"sync_every": 2}, {}),
    "local, bfloat16": ({"sync_every": 2, "sync_dtype": "bfloat16"}, {}),
}
RECIPE = {"recipe": {}, "recipe, sharded": SHARD}


def run_all(rendezvous, common):
    torch.backends.cudnn.allow_tf32 = False
    common = common | {"rendezvous": rendezvous}
    results = {}
    for name, (settings, arguments) in (EXACT | INEXACT).items():
        try:
            results[name] = syncing.update_as_a_learner(common | settings, **arguments)
        except torchbeast.UsageError as error:
            results[name] = str(error)
    place = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name, settings in RECIPE.items():
        with contextlib.suppress(torchbeast.UsageError):  # "sharded" above has recorded it.
            results[name] = syncing.update_by_the_recipe(common | settings, *place)
    return results | {
        "traffic": {
            name: watch_an_update(common | settings)
            for name, settings in (("one", {}), ("many", SMALL_BUCKETS), ("bfloat16", BFLOAT16))
        }
    }


def watch_an_update(settings):
    """The allreduces of one update, and when the first layer got its gradient."""
    events, all_reduce = [], dist.all_reduce

    def spy(tensor, *arguments, **options):
        events.append((tensor.dtype, tensor.nbytes))
        return all_reduce(tensor, *arguments, **options)

    with torchbeast.Learner(envs.Counter, config=torchbeast.Config(**settings)) as learner:
        rollout = next(learner.rollouts())
        first = learner.agent.encoder.layers[0]
        first.weight.register_hook(lambda _: events.append("first layer"))
        # Without a hook, one kernel would give all the gradients at once.
        first.register_forward_hook(lambda *_: None)
        dist.all_reduce = spy
        learner.update(rollout)
        dist.all_reduce = all_reduce
    return events


@pytest.fixture(scope="module", params=set_ups(2, 3, 4))
def ranks(request, tmp_path_factory):
    backend, device, size = request.param
    common = {"backend": backend, "disable_cuda": device == "cpu", "num_servers": 0, "seed": 0}
    common |= {"savedir": tmp_path_factory.mktemp("runs"), "num_actors": 4, "batch_size": 4}
    common |= {"preset": "default"}
    return on_ranks(size, run_all, common)


@pytest.fixture(autouse=True)
def spare_what_gloo_refuses_on_cuda(request):
    if "gloo-cuda" in request.node.name and "sharded" in request.node.name:
        assert "--shard on GPUs needs NCCL" in request.getfixturevalue("ranks")[0]["sharded"]
        pytest.skip("--shard on GPUs needs NCCL")


def train_plainly(result, agent=syncing.Branching, poisoned=None, hosts=None):
    plain = Plain(result, agent)
    for index in range(UPDATES):
        plain.update(fixed_rollout(index, plain.agent, poisoned))
    return plain


@pytest.mark.parametrize("name", EXACT)
def test_ranks_match_one_learner_on_the_joined_batch(ranks, name):
    results, arguments = [rank[name] for rank in ranks], EXACT[name][1]
    if len(ranks) == 3 and "hosts" in arguments:
        assert "as many learners on each host, but the hosts have ranks [[0, 2], [1]]" in results[0]
        return
    plain = train_plainly(results[0], **arguments)
    for result in results:
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
        torch.testing.assert_close(
            result["weights"][-1], weights_of(plain.agent), rtol=0, atol=1e-5
        )
        expected = getattr(plain.agent, "gradients", None)
        torch.testing.assert_close(result["gradients"], expected, rtol=1e-5, atol=1e-5)
        assert result["norms"] == pytest.approx(plain.norms, rel=1e-5, nan_ok=True)
        skipped = sum(map(math.isnan, plain.norms))
        assert skipped == ("poisoned" in arguments)
        row = result["row"]
        assert (row["updates"], row["skipped_updates"]) == (UPDATES - skipped, skipped)
        assert row["total_loss"] == pytest.approx(sum(plain.losses) / UPDATES, 1e-4, nan_ok=True)


@pytest.mark.parametrize("name", RECIPE)
def test_the_recipe_on_several_ranks_matches_one_on_the_joined_batch(ranks, name, small):
    weights, norms = syncing.update_by_the_recipe(small | {"batch_size": 4})
    for rank in ranks:
        torch.testing.assert_close(rank[name][0], ranks[0][name][0], rtol=0, atol=0)
        torch.testing.assert_close(rank[name][0], weights, rtol=1e-5, atol=2e-4)
        assert rank[name][1] == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16, sharded"])
def test_bfloat16_is_close_and_the_same_on_all_ranks(ranks, name):
    results = [rank[name] for rank in ranks]
    pairs = results[0]["gradients"][0], train_plainly(results[0]).agent.gradients[0]
    found, exact = (torch.cat([g.flatten() for g in grads if g is not None]) for grads in pairs)
    assert 1e-4 < (found - exact).norm() / exact.norm() < 2e-2
    torch.testing.assert_close(results[-1]["weights"], results[0]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "tolerance"), [("local", 1e-5), ("local, bfloat16", 1e-3)])
def test_sync_every_averages_weights_that_were_updated_apart(ranks, name, tolerance):
    results, size = [rank[name] for rank in ranks], len(ranks)
    plains = [Plain(result) for result in results]
    for index in range(UPDATES):
        for rank, plain in enumerate(plains):
            plain.update(columns_of(fixed_rollout(index, plain.agent, None), rank, size), size)
        if index % 2:
            apart = [weights_of(plain.agent) for plain in plains]
            mean = {key: sum(weights[key] for weights in apart) / size for key in apart[0]}
            for plain, result in zip(plains, results, strict=True):
                plain.agent.load_state_dict(mean)
                pair = result["weights"][index], results[0]["weights"][index]
                torch.testing.assert_close(*pair, rtol=0, atol=0)
        for plain, result in zip(plains, results, strict=True):
            pair = result["weights"][index], weights_of(plain.agent)
            torch.testing.assert_close(*pair, rtol=0, atol=tolerance)


def test_an_update_sends_bounded_buckets_as_early_as_it_can(ranks):
    one, many, bfloat16 = ranks[0]["traffic"].values()
    assert one == ["first layer", (torch.float32, one[1][1])]
    assert many.index("first layer") > 10
    sizes = [event[1] for event in many if event != "first layer"]
    assert (max(sizes), sum(sizes)) == (1048, one[1][1])
    # The counts travel apart.
    assert [dtype for dtype, _ in bfloat16[1:]] == [torch.bfloat16, torch.float32]
