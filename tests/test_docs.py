import contextlib
import re
import shlex
import sys
from pathlib import Path

import pytest
from support.commands import TESTS, env_server, run

import torchbeast
from torchbeast import polybeast
from torchbeast.__main__ import main
from torchbeast.settings import recipe

ROOT, DOCS = TESTS.parent, TESTS.parent / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# Their examples build on one another.
GETTING_STARTED, AFTER_TRAINING = DOCS / "getting-started.md", DOCS / "trained.md"


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    if page not in (GETTING_STARTED, AFTER_TRAINING)
    for index, code in enumerate(blocks_of(page, "python"))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_trains(code, capsys, monkeypatch):
    monkeypatch.setitem(recipe.BASE, "total_steps", 20_000)  # For those that give none.
    exec(code, {"__name__": "__main__"})
    assert "Learning finished" in capsys.readouterr().err


@pytest.mark.slow
def test_getting_started_works_from_top_to_bottom(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for code in blocks_of(GETTING_STARTED, "python"):
        file = Path(code.split()[1])
        file.write_text(code)
        request.addfinalizer(lambda name=file.stem: sys.modules.pop(name, None))
    _set_up, *lines = "".join(blocks_of(GETTING_STARTED, "sh")).splitlines()
    addresses = {}
    with contextlib.ExitStack() as servers:
        for number, line in enumerate(lines, 1):
            name, *words = (addresses.get(word, word) for word in shlex.split(line, comments=True))
            if name == "polybeast":
                polybeast.main([*words, "--total_steps", str(3000 + 500 * number)])
                assert "Learning finished" in capsys.readouterr().err
            elif name == "torchbeast":
                main(words)
            else:
                assert name == "polybeast_env"
                *words, flag, address = words
                assert flag == "--address"
                monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
                addresses[address], _ = servers.enter_context(env_server(*words))
    assert addresses
    assert all(Path(name).stat().st_size for name in ("curves.png", "pole.mp4", "walk.mp4"))


def test_the_examples_for_a_trained_run_work(small, tmp_path, monkeypatch, capsys):
    del small["savedir"]
    torchbeast.train("CartPole-v1", xpid="pole", total_steps=20, **small)
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^torchbeast (export [^#\n]*)", AFTER_TRAINING.read_text(), re.M):
        main(line.split())
    examples = blocks_of(AFTER_TRAINING, "python")
    assert examples
    for code in examples:
        capsys.readouterr()
        exec(code, {})
        assert capsys.readouterr().out


def test_the_reference_is_what_the_code_gives(tmp_path):
    # In a process of its own, because importing a 2019 learner changes the process.
    result = run("python", ROOT / "scripts" / "write_reference.py", tmp_path / "fresh.md")
    assert result.returncode == 0, result.stderr
    fresh, kept = (tmp_path / "fresh.md").read_text(), (DOCS / "reference.md").read_text()
    assert kept.splitlines() == fresh.splitlines(), "Run scripts/reference."


def test_every_public_name_loads():
    for package in (torchbeast, torchbeast.collective):
        for name in package.__all__:
            assert getattr(package, name).__name__.removeprefix("torchbeast.") == name


@pytest.mark.parametrize("name", ["polybeast_learner", "monobeast"])
def test_the_help_of_a_2019_learner_has_groups_defaults_and_the_version(name):
    shown = " ".join(run(name, "--help").stdout.split())
    assert re.search(r"--version .* Learning: .* --unroll_length X [^[]*\[80\] .* Run: ", shown)
    assert "[None]" not in shown


def test_every_link_leads_somewhere():
    def anchors_of(page):
        titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/([\w.-]+)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]
