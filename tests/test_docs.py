import re

import pytest
from support.commands import TESTS, run

import torchbeast
from torchbeast.__main__ import main

PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]
# Its examples work on a run, and train none.
AFTER_TRAINING = TESTS.parent / "docs" / "trained.md"


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    if page != AFTER_TRAINING
    for index, code in enumerate(examples_of(page))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_trains(code, tmp_path):
    result = run("python", "-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Learning finished" in result.stderr


def test_the_examples_for_a_trained_run_work(small, tmp_path, monkeypatch, capsys):
    del small["savedir"]
    torchbeast.train("CartPole-v1", xpid="pole", total_steps=20, **small)
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^torchbeast (export [^#\n]*)", AFTER_TRAINING.read_text(), re.M):
        main(line.split())
    examples = examples_of(AFTER_TRAINING)
    assert examples
    for code in examples:
        capsys.readouterr()
        exec(code, {})
        assert capsys.readouterr().out


def test_every_public_name_loads_and_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    for package in (torchbeast, torchbeast.collective):
        for name in package.__all__:
            assert getattr(package, name).__name__.removeprefix("torchbeast.") == name
            assert re.search(rf"[`.]{name}\b", text), name
