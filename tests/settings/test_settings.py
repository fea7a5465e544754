import pytest

from torchbeast import Config, UsageError
from torchbeast.settings import presets
from torchbeast.settings.flags import parse_flags, with_file


def settle(flags, saved=None):
    given = with_file(parse_flags(Config, "polybeast", "", flags.split()))
    return presets.complete(presets.over_saved(given.model_dump(exclude_unset=True), saved or {}))


def test_with_no_flags_the_settings_are_those_of_2019():
    assert (
        settle("").model_dump().items()
        >= {
            "env": "PongNoFrameskip-v4",
            "network": "resnet",
            "num_actors": 4,
            "total_steps": 100_000,
            "batch_size": 8,
            "unroll_length": 80,
            "entropy_cost": 0.0006,
            "baseline_cost": 0.5,
            "discounting": 0.99,
            "reward_clipping": "abs_one",
            "optimizer": "rmsprop",
            "learning_rate": 0.00048,
            "alpha": 0.99,
            "momentum": 0,
            "epsilon": 0.01,
            "grad_norm_clipping": 40,
        }.items()
    )


def test_flags_beat_saved_settings_which_beat_the_preset():
    default = Config().batch_size
    config = settle(f"--batch_size {default}", {"batch_size": 1, "unroll_length": 2})
    assert (config.batch_size, config.unroll_length, config.num_actors) == (default, 2, 4)


def test_local_servers_can_replace_saved_remote_ones():
    assert settle("--num_servers 1", {"env_servers": ["a:1"]}).env_servers == ()
    assert settle("--env_servers a:1", {"num_servers": 1}).num_servers is None
    assert settle("--env_servers a:1 --preset classic").num_servers is None


def test_flags_take_exponents_lists_and_json():
    config = settle(
        '--unroll_length=3 --total_steps 2e6 --env_servers a:1,b:2, --agent_kwargs {"a":[1]}'
    )
    assert (config.unroll_length, config.total_steps) == (3, 2_000_000)
    assert (config.env_servers, config.agent_kwargs) == (("a:1", "b:2"), {"a": [1]})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--learning-rate 1", r"no flag --learning-rate. Did you mean --learning_rate\?"),
        ("--precis float32", r"no flag --precis. Did you mean --precision\?"),
        ("CartPole-v1", "No flag takes 'CartPole-v1'. .* See polybeast --help"),
        ("--env", "--env: expected one argument"),
        ("--batch_size 0", "--batch_size cannot be '0'.*greater than or equal to 1"),
        ("--batch_size eight", "--batch_size cannot be 'eight'.*valid integer"),
        ("--discounting nan", "--discounting cannot be 'nan'"),
        ("--transport tcp", "'auto' or 'grpc'"),
        ("--env_kwargs {length:7}", "must be a JSON object, such as"),
        ("--env_kwargs [7]", "must be a JSON object, such as"),
        ("--max_learner_queue_size 1", r"at least --batch_size \(8\)"),
        ("--env_servers a:1 --num_servers 2", "Drop --num_servers"),
        ("--env_servers a:1 --vector_env off", "to polybeast_env"),
    ],
)
def test_a_bad_flag_names_the_cause_and_the_fix(flags, words):
    with pytest.raises(UsageError, match=words):
        settle(flags)


def test_a_config_is_frozen_and_suggests_the_near_setting():
    with pytest.raises(ValueError, match="frozen"):
        Config().batch_size = 1
    with pytest.raises(UsageError, match=r"Did you mean batch_size\?"):
        Config(batchsize=1)


@pytest.mark.parametrize(
    ("env", "preset"),
    [
        ("Acrobot-v1", "recipe"),
        ("ALE/Pong-v5", "atari"),
        ("Pendulum-v1", "recipe"),
    ],
)
def test_only_atari_has_a_preset_of_its_own(make_learner, env, preset):
    with make_learner(env, batch_size=8) as learner:
        assert f"with preset {preset}," in (learner.run_dir / "out.log").read_text()
    assert learner.config.total_steps == Config(**presets.PRESETS[preset]).total_steps


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({"loss": "ppo"}, (128, 128, 8)),
        ({"batch_size": 8}, (8, 8, 1)),
        ({"num_actors": 8}, (8, 128, 8)),
        ({"num_actors": 256}, (256, 256, 16)),
    ],
)
def test_ataris_sizes_follow_each_other(given, sizes):
    config = presets.complete({"env": "ALE/Pong-v5", **given})
    assert (config.num_actors, config.batch_size, config.minibatches) == sizes


@pytest.mark.parametrize(
    "given",
    [{"agent": "mine:Agent"}, {"vector_env": "off"}, {"loss": "impala"}, {"network": "auto"}],
)
def test_atari_with_another_agent_or_method_gets_impalas_settings(given):
    assert presets.complete({"env": "ALE/Pong-v5", **given}).preset == "impala"


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_file_beats_saved_settings_and_flags_beat_it(tmp_path, start):
    text = """
        # A comment
        Batch-Size = 5
        unroll_length = 6
        total_steps = 2e6
        loss = "APPO"
        [env_kwargs]
        Length = [7]
    """
    (tmp_path / "a.toml").write_text(start + text, newline="\r\n")
    config = settle(f"--config {tmp_path}/a.toml --unroll_length 2", {"batch_size": 1, "epochs": 3})
    assert (config.batch_size, config.unroll_length, config.epochs) == (5, 2, 3)
    assert (config.total_steps, config.loss, config.env_kwargs) == (2e6, "appo", {"Length": [7]})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"lerning_rate = 1", r"no setting lerning_rate. Did you mean learning_rate\?"),
        (b"batch_size = 0", "--batch_size cannot be 0"),
        (b"env = CartPole-v1", r"line 1.*must be TOML"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"seed = 1\nSEED = 2", "sets seed twice"),
        (b"[learning]\nseed = 1", r"Drop the line \[learning\]"),
        (b"a = " + b"[" * 10**5, "recursion"),
        (b" " * (2**20 + 1), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause_and_the_fix(tmp_path, data, words):
    (tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(UsageError, match=f"a.toml.*{words}"):
        settle(f"--config {tmp_path}/a.toml")


def test_a_resume_does_not_give_all_ranks_the_servers_of_a_tables_first():
    assert settle("", {"env_servers": ["a:1"], "rank_table": "table.json"}).env_servers == ()


def test_a_setting_with_no_effect_gets_a_warning(make_learner):
    settings = {"momentum": 0.9, "reward_scale": 2, "normalize_observations": True}
    with make_learner("FrozenLake-v1", normalize_returns=True, **settings) as learner:
        messages = (learner.run_dir / "out.log").read_text()
    assert all(f"--{name} has no effect" in messages for name in settings)
