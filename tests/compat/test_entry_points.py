"""The commands' `parser` and `main`, in this process."""

import json

import pytest

import torchbeast
from compat.importing import load

TINY = ["--env", "Mock", "--xpid", "run", "--unroll_length", "1", "--disable_cuda"]


def test_each_parser_has_the_2019_flags_and_defaults():
    shared = {
        "mode": "train",
        "xpid": None,
        "num_actors": 4,
        "total_steps": 100000,
        "batch_size": 8,
    }
    shared |= {"unroll_length": 80, "num_learner_threads": 2, "entropy_cost": 0.0006, "alpha": 0.99}
    shared |= {
        "baseline_cost": 0.5,
        "discounting": 0.99,
        "reward_clipping": "abs_one",
        "momentum": 0,
    }
    shared |= {"learning_rate": 0.00048, "epsilon": 0.01, "grad_norm_clipping": 40}
    shared |= dict.fromkeys(["disable_checkpoint", "disable_cuda", "use_lstm"], False)
    pipes, env = {"pipes_basename": "unix:/tmp/polybeast"}, {"env": "PongNoFrameskip-v4"}
    own = {"savedir": "~/palaas/torchbeast", "num_inference_threads": 2, "num_actions": 6}
    own |= {"max_learner_queue_size": None, "write_profiler_trace": False}
    for name, expected in {
        "polybeast_learner": shared | pipes | own,
        "polybeast_env": pipes | env | {"num_servers": 4},
        "monobeast": shared | env | {"savedir": "~/logs/torchbeast", "num_buffers": None},
    }.items():
        assert vars(load(name).parser.parse_args([])) == expected
    flags = load("monobeast").parser.parse_args(["--num_threads", "3", "--mom", "0.5"])
    assert (flags.num_learner_threads, flags.momentum) == (3, 0.5)


@pytest.mark.parametrize("flags", ["--num_buffers 4 --batch_size 2", "--num_buffers 7"])
def test_monobeast_refuses_too_few_buffers(flags):
    module = load("monobeast")
    with pytest.raises(ValueError, match="num_buffers should be larger than"):
        module.main(module.parser.parse_args(flags.split()))


@pytest.mark.parametrize("name", ["polybeast", "polybeast_learner", "polybeast_env", "monobeast"])
def test_a_wrong_flag_exits_with_2(name, capsys):
    mistakes = {"no flag --nonsense": ["--nonsense"]}
    if name != "monobeast":
        mistakes["must begin with unix:"] = ["--pipes_basename", "/tmp/x"]
    for words, flags in mistakes.items():
        with pytest.raises(SystemExit, match="2"):
            load(name).main(flags)
        assert words in capsys.readouterr().err


def test_a_config_file_beats_the_defaults_of_an_old_command(tmp_path, capsys):
    (file := tmp_path / "run.toml").write_text(
        f'savedir = "{tmp_path}/elsewhere"\nnum_servers = 0\nnetwork = "nature"\ntotal_steps = 8'
    )
    load("polybeast_learner").main([*TINY, "--config", str(file)])
    assert "Training NatureCnn" in (tmp_path / "elsewhere" / "run" / "out.log").read_text()
    file.write_text(f'savedir = "{tmp_path}/empty"\nmode = "test"')
    for name in ("polybeast", "monobeast"):
        with pytest.raises(SystemExit):
            load(name).main(["--config", str(file)])
        assert f"no checkpoint at {tmp_path}/empty" in capsys.readouterr().err


@pytest.mark.slow
def test_parsed_flags_count_on_a_resume_even_at_their_defaults(run_dir):
    module, flags = load("monobeast"), [*TINY, "--num_actors", "1"]
    module.main([*flags, "--total_steps", "2", "--batch_size", "2", "--num_servers", "0"])
    module.train(module.parser.parse_args([*flags, "--total_steps", "10", "--batch_size", "8"]))
    assert json.loads((run_dir / "meta.json").read_text())["args"]["batch_size"] == 8
    assert "has no effect" not in (run_dir / "out.log").read_text()


@pytest.mark.parametrize(
    ("command", "name", "fix"),
    [
        ("polybeast_learner", "Net", "--agent"),
        ("monobeast", "create_env", "--env"),
        ("polybeast_env", "create_env", "--env"),
    ],
)
def test_a_replaced_name_is_refused_and_not_ignored(monkeypatch, command, name, fix):
    module = load(command)
    monkeypatch.setitem(vars(module), name, object())
    with pytest.raises(torchbeast.UsageError, match=f"{command}.{name} was replaced.*{fix}"):
        module.main(module.parser.parse_args([]))


def test_a_star_import_brings_the_names_that_load_on_use():
    for command, names in {
        "polybeast_learner": {"parser", "Net", "learn", "compute_entropy_loss"},
        "monobeast": {"main", "AtariNet"},
        "polybeast_env": {"Env", "serve"},
    }.items():
        load(command)
        exec(f"from torchbeast.{command} import *", found := {})
        assert names <= found.keys()
