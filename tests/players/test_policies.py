import functools
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.games import Higher, InTurn, Luck, Roles, Together

import torchbeast
from torchbeast import UsageError
from torchbeast.__main__ import main
from torchbeast.settings.policies import assign_players

PLAYERS = ["red_0", "red_1", "blue_0", "judge"]
SPACES = [1, 1, 1, 2]
SIGNS = np.float32([[0, 1], [1, 0]])
QUICK = {"num_actors": 32, "batch_size": 64, "unroll_length": 8, "deterministic": True}


@pytest.mark.parametrize(
    ("setting", "teams"),
    [
        ("auto", {"shared": [0, 1, 2], "judge": [3]}),
        (" Separate", {name: [at] for at, name in enumerate(PLAYERS)}),
        (
            '{"red": ["red_1", "red_0"], "blue": "blue_0", "judge": ["judge"]}',
            {"red": [0, 1], "blue": [2], "judge": [3]},
        ),
        (
            {"red_0": "a", "red_1": "b", "blue_0": "a", "judge": "c"},
            {"a": [0, 2], "b": [1], "c": [3]},
        ),
    ],
)
def test_players_are_grouped_as_asked(setting, teams):
    assert assign_players(torchbeast.Config(policies=setting).policies, PLAYERS, SPACES) == teams


def test_policies_whose_players_have_one_stem_get_different_names():
    assert assign_players("auto", ["a_0", "a_1", "a_2"], [1, 1, 2]) == {"a_0": [0, 1], "a_2": [2]}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("shared", "it must be auto, separate or JSON"),
        ('["red_0"]', "it must be auto, separate or JSON"),
        ('{"a": 3}', "it must be auto, separate or JSON"),
        ("[" * 100_000, "recursion"),
        ('{"a": ["red_0", "red_1", "blue_0"]}', "judge has no policy"),
        ('{"a": ["red_0", "red_2"]}', "there is no player 'red_2'"),
        ('{"red_0": "a", "red_0": "b"}', "it names red_0 twice"),
        (json.dumps({"all": PLAYERS}), "red_0 and judge differ in spaces"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_grouping_gets_one_line_that_lists_the_players(setting, cause):
    with pytest.raises(UsageError, match=cause) as error:
        assign_players(setting, PLAYERS, SPACES)
    assert str(error.value).endswith("The players are red_0, red_1, blue_0, judge.")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("CartPole-v1", {"self_play": True}, "need a PettingZoo env"),
        ("CartPole-v1", {"critic_keys": "state"}, "it is no Dict"),
        (Together, {"critic_keys": "state"}, "Nor is the env a PettingZoo one with a state"),
        (
            Together,
            {"agent": "wasp=torchbeast:ActorCritic"},
            r"ant \(ant_0, ant_1\), bee \(bee_0\)",
        ),
        (Together, {"sync_every": 2}, "take one policy"),
        ([Together, Roles], {}, "must have the same players"),
    ],
)
def test_what_cannot_work_is_refused(small, env, settings, words):
    with pytest.raises(UsageError, match=words):
        torchbeast.train(env, **small | settings)


def test_players_who_share_a_policy_can_tell_who_they_are(small):
    run_dir = torchbeast.train(Roles, **small | QUICK, total_steps=8000).run_dir
    both = torchbeast.load(run_dir, greedy=True)
    answers = {it: [both(sign, player=it) for sign in SIGNS] for it in both.players}
    assert answers == {"left": [0, 1], "right": [2, 1]}
    assert torchbeast.load(run_dir, policy="right", greedy=True)(SIGNS[0]) == 2
    with pytest.raises(UsageError, match=r"plays left, right\. Call it with player="):
        both(SIGNS[0])

    main(["export", str(run_dir), "--greedy"])
    main(["export", str(run_dir), "--greedy", "--policy", "right"])
    shared, right = (
        torch.export.load(run_dir / f"model{it}.pt2").module() for it in ("", "-right")
    )
    inputs = torch.tensor(SIGNS), torch.zeros(2), torch.ones(2, dtype=bool), torch.zeros(2, 1)
    assert shared(*inputs, player=torch.tensor([1, 0]))[0].tolist() == [2, 1]
    assert right(*inputs)[0].tolist() == [2, 1]


class Linear(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.heads = torch.nn.Linear(observation_space.shape[0], 1 + action_space.n)

    def forward(self, step, state):
        out = self.heads(step.observation / 1e4)
        return torchbeast.Output(torchbeast.Categorical(out[..., 1:]), out[..., 0]), state


def test_each_policy_has_its_own_agent_optimiser_and_columns_and_resumes_with_them(make_learner):
    with make_learner(InTurn, {"bee": Linear}, xpid="run", total_steps=200) as learner:
        assert list(map(type, learner.agent.values())) == [torchbeast.ActorCritic, Linear]
        for rollout in learner.rollouts():
            assert (
                set(rollout.steps.player.unique().tolist())
                <= {"ant": {0, 1}, "bee": {2}}[rollout.policy]
            )
            learner.update(rollout.to("cpu").columns(slice(None)))
    assert {"pg_loss/ant", "pg_loss/bee"} <= torchbeast.read_logs(learner.run_dir).keys()
    saved = torch.load(learner.run_dir / "model.tar")

    with make_learner(InTurn, xpid="run", total_steps=400) as again:
        again.save()
    resaved = torch.load(again.run_dir / "model.tar")
    for name, own in saved["policies"].items():
        assert own["rollouts"] == resaved["policies"][name]["rollouts"] > 0
        weights = resaved["policies"][name]["model_state_dict"]
        torch.testing.assert_close(weights, own["model_state_dict"])
        states = (it["optimizer_state_dict"]["state"] for it in (own, resaved["policies"][name]))
        torch.testing.assert_close(*states)

    assert type(torchbeast.load(again.run_dir, policy="bee").agent) is Linear
    with pytest.raises(UsageError, match=r"Name a policy or a player. The policies are ant \("):
        torchbeast.load(again.run_dir)
    with pytest.raises(UsageError, match="not those of the saved run"):
        make_learner(Roles, torchbeast.ActorCritic, xpid="run", total_steps=400)


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (Roles, "shared=gift.run.theirs:Agent"),
        ("CartPole-v1", "gift.run.theirs:Agent=x"),
        (Roles, "opponent"),
    ],
)
def test_a_saved_run_cannot_hide_its_code(small, tmp_path, monkeypatch, env, agent):
    monkeypatch.chdir(tmp_path)
    run_dir = torchbeast.train(
        env, **small | {"savedir": "gift"}, total_steps=20, xpid="run"
    ).run_dir
    (run_dir / "theirs.py").write_text("raise SystemExit('it ran')")
    saved, metadata = (
        torch.load(run_dir / "model.tar"),
        json.loads((run_dir / "meta.json").read_text()),
    )
    saved["flags"]["agent"] = "gift.run.theirs:Agent" if agent == "opponent" else agent
    (run_dir / "sub").mkdir()
    torch.save(saved, path := run_dir / ("sub/other.tar" if agent == "opponent" else "model.tar"))
    metadata["args"]["opponents"] = [str(path)]
    (run_dir / "meta.json").write_text(json.dumps(metadata))
    resume = functools.partial(torchbeast.train, savedir=run_dir.parent, xpid="run", total_steps=99)
    with pytest.raises(UsageError, match="came with the run"):
        resume() if agent == "opponent" else torchbeast.load(run_dir)


def test_separate_policies_start_from_the_shared_one(small, make_learner):
    shared = torchbeast.train(Roles, **small, total_steps=50)
    with make_learner(Roles, init_from=shared.run_dir, policies="separate") as learner:
        for agent in learner.agent.values():
            assert torch.equal(agent.policy.weight, shared.agent.policy.weight)


def test_a_mask_in_info_needs_no_flag(make_learner):
    with make_learner(Higher, total_steps=300) as learner:
        columns = torchbeast.Rollout.cat(list(learner.rollouts()))
    assert learner.metrics["env_faults"] == 0
    taken = [columns.action[columns.valid & (columns.steps.player[1:] == it)] for it in range(2)]
    assert [actions.unique().tolist() for actions in taken] == [[0, 1, 2], [0, 1]]


class Secretive(gymnasium.Env):
    """`Luck` for one agent."""

    observation_space = spaces.Dict(sign=spaces.Discrete(2), secret=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"sign": self.np_random.integers(2), "secret": self.np_random.normal(size=1)}
        return self.seen, {}

    def step(self, action):
        return (
            self.seen,
            5 * self.seen["secret"][0] + (action == self.seen["sign"]),
            True,
            False,
            {},
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "key", "observations", "more"),
    [
        (Luck, "state", SIGNS, {}),
        (Secretive, "secret", [{"sign": 0}, {"sign": 1}], {"use_lstm": True}),
    ],
)
def test_only_the_value_sees_a_critic_key(small, env, key, observations, more):
    result = torchbeast.train(env, **small | QUICK | more, critic_keys=key, total_steps=6000)
    assert torchbeast.read_logs(result.run_dir)["explained_variance"][-1] > 0.9
    name = "left" if env is Luck else None
    policy = torchbeast.load(result.run_dir, policy=name, greedy=True)
    for sign, observation in enumerate(observations):
        policy.reset()
        assert policy(observation) == sign

    output = result.run_dir / "policy.pt2"
    main(["export", str(result.run_dir), "--output", str(output), *["--policy", name] * bool(name)])
    program = torch.export.load(output)
    assert any("central_value" in it for it in result.agent.state_dict())
    assert not any(
        "central_value" in it for it in (*program.state_dict, *policy.agent.state_dict())
    )
    assert not any(key in it for it in program.graph_signature.user_inputs if it != "state")


class Peeking(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.encoder = torchbeast.Encoder(observation_space)
        self.head = torchbeast.PolicyHead(self.encoder.size, action_space)

    def forward(self, step, state):
        hidden = self.encoder(step.observation)
        return torchbeast.Output(self.head(hidden), hidden[..., 0]), state


def test_a_policy_that_reads_a_critic_key_is_refused(make_learner):
    with pytest.raises(UsageError, match="policy of Peeking reads secret"):
        make_learner(Secretive, Peeking, critic_keys="secret")
