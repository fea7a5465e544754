"""What a run says of itself is true and whole."""

import csv
import io
import json
import re
import shlex
import signal
import subprocess
import sys
import threading
import types

import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from support import envs
from support.agents import Tiny, Uniform
from support.checks import read_log, take, take_until_each_env_has
from support.commands import DEADLINE, command, run
from support.serving import serving

import torchbeast
from torchbeast.__main__ import main
from torchbeast.files import save_error
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metrics import LostEpisodes
from torchbeast.settings.flags import parse_flags, with_file


def meta(run_dir):
    return json.loads((run_dir / "meta.json").read_text())


def files_of(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


@pytest.fixture
def train(small):
    return lambda env=None, agent=None, **more: torchbeast.train(
        env, agent, **small | {"xpid": "my run", "total_steps": 60} | more
    )


@pytest.mark.parametrize(
    "change", [{"env": envs.Seeded}, {"seed": 5}, {"learning_rate": 0.5}, {"total_steps": 30}]
)
def test_a_finished_run_refuses_settings_that_it_would_never_use(train, change):
    before = files_of(run_dir := train(envs.Counter).run_dir)
    with pytest.raises(torchbeast.UsageError, match=f"has finished.*--{min(change)} from"):
        train(**change)
    assert files_of(run_dir) == before
    assert train(checkpoint_interval=5).metrics["mean_return_100"] == 7
    assert meta(run_dir)["successful"]


def test_a_resume_records_its_changes_and_keeps_no_score_of_another_env(train):
    step = train(envs.Counter).metrics["step"]
    result = train(env_kwargs={"length": 2}, total_steps=120)
    assert result.metrics["mean_return_100"] == 2
    (change,) = meta(result.run_dir)["changes"]
    assert (change["step"], change["settings"]) == (
        step,
        {"env_kwargs": [{}, {"length": 2}], "total_steps": [60, 120]},
    )


def test_a_loop_that_breaks_is_not_successful(make_learner):
    with make_learner(envs.Counter) as learner:
        learner.update(take(learner, 1)[0])
    assert not meta(learner.run_dir)["successful"]


class Flaky(envs.Counter):
    def __init__(self, env_index, share):
        super().__init__(env_index, length=20)
        self.share = share

    def step(self, action):
        if self.t == 15 and self.np_random.random() < self.share:
            raise OSError("the simulator has gone")
        return super().step(action)


@pytest.mark.parametrize("total_steps", [300, 10**6])
def test_an_env_that_mostly_fails_ends_the_run_with_its_error(train, small, total_steps):
    with pytest.raises(torchbeast.EnvError, match=r"(?s)survivors.*the simulator has gone"):
        train(Flaky, Uniform, env_kwargs={"share": 0.9}, total_steps=total_steps, preset="default")
    assert not meta(small["savedir"] / "my run")["successful"]


def test_a_retry_does_not_make_a_failed_run_successful(train, small):
    settings = {"env_kwargs": {"share": 0.9}, "total_steps": 200, "preset": "default"}
    for _ in range(2):
        with pytest.raises(torchbeast.EnvError, match="to faults"):
            train(Flaky, Uniform, **settings)
        assert not meta(small["savedir"] / "my run")["successful"]


def test_faults_that_each_cut_many_episodes_end_the_run():
    counts = dict.fromkeys(["lost_episodes", "episodes", "steps", "env_faults", "server_faults"], 0)
    watch = LostEpisodes(256, metrics := types.SimpleNamespace(last_fault="", **counts))
    for _ in range(20):
        assert watch.check(is_last=False) is None
        for name, more in {
            "lost_episodes": 64,
            "episodes": 6,
            "steps": 3000,
            "env_faults": 1,
        }.items():
            setattr(metrics, name, getattr(metrics, name) + more)
    assert "1280 of the last 1400" in str(watch.check(is_last=False))


def test_an_agent_that_only_real_observations_suit_is_saved(train):
    class Logarithmic(Tiny):
        def forward(self, step, state):
            return super().forward(step._replace(observation=step.observation.log1p()), state)

    assert (train(envs.Counter, Logarithmic).run_dir / "model.tar").exists()


def test_rare_faults_are_survived_and_every_score_names_them(train, capsys):
    settings = {"total_steps": 2000, "preset": "default", "unroll_length": 50}
    result = train(Flaky, Uniform, env_kwargs={"share": 0.1}, **settings)
    assert meta(result.run_dir)["successful"]
    lost = result.metrics["lost_episodes"]
    assert 0 < lost <= result.metrics["env_faults"]
    words = f"leaves out {lost} episodes that were lost, the last to OSError: the simulator"
    assert words in (result.run_dir / "out.log").read_text()
    exam = ["eval", "my run", "--savedir", str(result.run_dir.parent), "--num_servers", "0"]
    main([*exam, "--episodes", "60"])
    said = capsys.readouterr().out
    assert "cut by a fault, the last by OSError: the simulator has gone" in said
    assert "max_episode_steps" not in said
    with pytest.raises(SystemExit, match="1"):
        main([*exam, "--episodes", "20", "--env_kwargs", '{"share": 0.9}'])
    assert "so there is no score" in capsys.readouterr().err


@pytest.mark.parametrize("more_steps", [1, 10**5])
def test_a_run_that_diverges_keeps_its_checkpoint_and_its_advice_works(train, small, more_steps):
    first = train("Pendulum-v1", preset="continuous", minibatches=1)
    before, total_steps = (first.run_dir / "model.tar").read_bytes(), first.metrics["step"]
    with pytest.raises(torchbeast.UsageError, match="NaN or infinite"):
        train(learning_rate=1e30, total_steps=total_steps + more_steps)
    assert (first.run_dir / "model.tar").read_bytes() == before
    assert (first.run_dir / "diverged.tar").exists()
    advice = (first.run_dir / "out.log").read_text().rpartition("Resume with ")[2]
    given = parse_flags(torchbeast.Config, "", "", shlex.split(advice))
    result = torchbeast.train(**given.model_dump(exclude_unset=True), total_steps=200)
    assert (result.run_dir, meta(first.run_dir)["successful"]) == (first.run_dir, True)
    assert result.agent.config.learning_rate == 0.002


def as_spreadsheet(text, change=lambda rows: rows, **dialect):
    rows = change(list(csv.reader(text.splitlines())))
    csv.writer(output := io.StringIO(), **dialect).writerows(rows)
    return output.getvalue()


def with_decimal_commas(rows):
    return [[re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: as_spreadsheet(text, with_decimal_commas, delimiter=";"),
        lambda text: "\ufeff" + as_spreadsheet(text, quoting=csv.QUOTE_ALL),
        lambda text: as_spreadsheet(text, lambda rows: [rows[0], *rows[:0:-1]], delimiter="\t"),
        lambda text: as_spreadsheet(text, lambda rows: [["My run"], [], *(r[::-1] for r in rows)]),
        lambda text: text.replace("\n", "\n\n").upper(),
        lambda text: text.replace("\n", "\r"),
        str.rstrip,
    ],
    ids=["semicolons", "quotes", "sorted", "reordered", "capitals", "CR", "no last line break"],
)
def test_a_log_that_a_spreadsheet_saved_goes_on_whole(tmp_path, save):
    log = LogFiles(tmp_path, 0)
    rows = [log.write({"step": 9 * n, "returns": (1.5, 2.0), "loss": n / 4}) for n in range(1, 5)]
    for path in (tmp_path / "logs.csv", tmp_path / "fields.csv"):
        path.write_text(save(path.read_text()))
    rows[3] = LogFiles(tmp_path, 27).write({"step": 30, "returns": (), "loss": 0.5})
    assert read_log(tmp_path) == [{name: str(cell) for name, cell in row.items()} for row in rows]
    assert b",36," in (tmp_path / "logs.rolled_back.csv").read_bytes()


def test_a_log_that_cannot_be_read_stops_a_resume_with_nothing_changed(train):
    log = train(envs.Counter).run_dir / "logs.csv"
    log.write_bytes(log.read_text().encode("utf-16"))
    before = files_of(log.parent)
    with pytest.raises(torchbeast.UsageError, match="save it as CSV in UTF-8"):
        train(total_steps=120)
    assert files_of(log.parent) == before


def test_the_first_line_of_the_log_names_every_column(make_learner):
    with make_learner(envs.Counter) as learner:
        take(learner, 1)
        learner.save()
        learner.log(late=4)
    header, *rows = csv.reader((learner.run_dir / "logs.csv").read_text().splitlines())
    assert (len(rows), header[0], header[-1], rows[-1][-1]) == (2, "# _tick", "late", "4.0")
    assert max(map(len, rows)) == len(header)
    assert read_log(learner.run_dir)[-1]["late"] == "4.0"


def three_counters(env_index):
    return SyncVectorEnv([lambda n=n: envs.Counter(env_index + n) for n in range(3)])


def test_a_vector_env_of_a_fixed_size_is_evaluated(train, capsys):
    result = train(three_counters, num_actors=6, eval_interval=60, eval_episodes=4)
    assert (result.metrics["eval/mean_return"], result.metrics["eval/episodes"]) == (7, 6)
    main(["eval", str(result.run_dir), "--episodes", "5", "--num_servers", "1"])
    assert "mean return 7 " in capsys.readouterr().out


def test_a_run_on_named_pipes_is_evaluated(train, tmp_path):
    pipes = {"pipes_basename": f"unix:{tmp_path}/p", "num_servers": 1}
    assert train(envs.Counter, eval_interval=60, **pipes).metrics["eval/mean_return"] == 7


def test_a_run_whose_last_evaluation_fails_is_not_successful(train, small):
    def make(env_index):
        return envs.Faulty(env_index, "reset" if env_index >= 4 else "nowhere")

    with pytest.raises(torchbeast.EnvError, match="final evaluation failed"):
        train(make, eval_interval=60)
    assert not meta(small["savedir"] / "my run")["successful"]
    assert train(envs.Counter, total_steps=99).metrics["eval/mean_return"] == 7


def flags(text):
    return parse_flags(torchbeast.Config, "polybeast", "", shlex.split(text))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((f"--total_steps {x}", 1_500_000) for x in ("1.5M", "1500k", "1,500,000", "1.500.000")),
        *((f"--total_steps {x}", 1_500_000) for x in ("1.5e6", "1_500_000", "'1 500 000'")),
        ("--env_servers a:1 --env_servers b:2,c:3", ("a:1", "b:2", "c:3")),
        ("--env_kwargs '{\"a\": 1}' --env_kwargs '{\"b\": 2}'", {"a": 1, "b": 2}),
        *((f"--use_lstm{x}", False) for x in (" False", "=false", " 0")),
        *((f"--use_lstm{x}", True) for x in (" True", "=yes", "")),
    ],
)
def test_a_flag_means_what_was_meant(text, meant):
    given = flags(text).model_dump(exclude_unset=True, exclude={"core"})  # --use_lstm sets it.
    assert list(given.values()) == [meant]


def test_a_flag_that_is_unclear_says_why(tmp_path):
    (tmp_path / "run.toml").write_text("total_steps = 100.000\n")
    for text, words in [
        ("--total_steps 100.000", "thousands or a decimal point"),
        (f"--config {tmp_path}/run.toml", "thousands or a decimal point"),
        ("--total_steps 1.2345k", "fractional part"),
        ("--env_servers a:1 b:2", "No flag takes 'b:2'"),
    ]:
        with pytest.raises(torchbeast.UsageError, match=words):
            with_file(flags(text))


def test_a_mistyped_name_starts_no_run(train, small):
    train(envs.Counter)
    for more in ({}, {"learning_rate": 0.1}):
        with pytest.raises(torchbeast.UsageError, match=r"no run my rnu .* Did you mean my run"):
            torchbeast.train(savedir=small["savedir"], xpid="my rnu", **more)


def test_an_info_key_that_never_comes_is_named(train):
    log = (train(envs.Counter, info_keys="sucess").run_dir / "out.log").read_text()
    assert log.count("No step has had info['sucess']") == 1


def test_sizes_that_cannot_fit_are_refused_before_they_are_made(make_learner):
    class Huge(Uniform):
        def initial_state(self, batch_size):
            return torch.zeros(()).expand(batch_size, 2**40)

    with pytest.raises(torchbeast.UsageError, match="A group has 1 to 65536 envs"):
        make_learner(lambda: pytest.fail("built"), num_actors=2**20)
    with pytest.raises(torchbeast.UsageError, match="Lower the agent's state"):
        make_learner(envs.Counter, Huge)


def test_advice_on_a_failed_write_fits_its_cause(tmp_path):
    assert "Make room" in str(save_error(tmp_path, OSError(28, "No space left on device")))
    assert "may write there" in str(save_error(tmp_path, OSError(13, "Permission denied")))


def test_a_list_of_servers_may_be_half_saved_at_the_start(make_learner, tmp_path):
    (listing := tmp_path / "servers").write_text("127.0.")
    with serving(envs.Counter) as address:
        threading.Timer(0.3, listing.write_text, [address]).start()
        with make_learner(None, env_servers=f"@{listing}", num_servers=None) as learner:
            take_until_each_env_has(learner, 1)
    assert learner.metrics["servers_up"] == 1


@pytest.mark.slow
def test_learners_that_share_a_server_count_it_once(run_dir):
    with serving(envs.Counter) as address:
        sizes = ["--num_learners", 2, "--num_actors", 4, "--total_steps", 300, "--disable_cuda"]
        result = run("polybeast", "--env_servers", address, "--xpid", "run", *sizes)
    assert result.returncode == 0, result.stderr
    assert read_log(run_dir)[-1]["servers_up"] == "1"


@pytest.mark.parametrize("start", [command("polybeast"), [sys.executable, "-m", "torchbeast"]])
def test_ctrl_c_during_the_first_imports_prints_no_traceback(tmp_path, monkeypatch, start):
    (tmp_path / "pydantic.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = subprocess.run(start, capture_output=True, timeout=DEADLINE, check=False)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")
