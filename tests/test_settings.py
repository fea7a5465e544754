import pytest

from torchbeast import Config, UsageError, presets
from torchbeast.command_line import parse_flags


def settle(flags, saved=None):
    given = parse_flags(Config, "polybeast", "", flags.split()).model_dump(exclude_unset=True)
    return presets.complete(presets.over_saved(given, saved or {}))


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


def test_flags_take_prefixes_exponents_lists_and_json():
    config = settle('--unroll=3 --total_steps 2e6 --env_servers a:1,b:2, --agent_kwargs {"a":[1]}')
    assert (config.unroll_length, config.total_steps) == (3, 2_000_000)
    assert (config.env_servers, config.agent_kwargs) == (("a:1", "b:2"), {"a": [1]})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--learning-rate 1", r"no flag --learning-rate. Did you mean --learning_rate\?"),
        ("CartPole-v1", "no flag CartPole-v1. See polybeast --help"),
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
