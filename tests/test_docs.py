import re

import pytest
from support.commands import TESTS, run

import torchbeast

PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_trains(code, tmp_path):
    result = run("python", "-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Learning finished" in result.stderr


def test_every_public_name_loads_and_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    for package in (torchbeast, torchbeast.collective):
        for name in package.__all__:
            assert getattr(package, name).__name__.removeprefix("torchbeast.") == name
            assert re.search(rf"[`.]{name}\b", text), name
