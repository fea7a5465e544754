import gc
import sys

import pytest

from torchbeast.importing import without_gc


@pytest.mark.parametrize("imports", [True, False])
def test_only_an_import_makes_objects_old(imports, monkeypatch):
    gc.unfreeze()  # Python 3.12 starts with some frozen.
    gc.collect()
    with without_gc():
        made = []
        if imports:
            monkeypatch.setitem(sys.modules, "another", gc)
    assert gc.isenabled()
    assert any(each is made for each in gc.get_objects(generation=2)) == imports


def test_what_a_user_has_frozen_stays_so(monkeypatch):
    gc.freeze()
    try:
        with without_gc():
            monkeypatch.setitem(sys.modules, "another", gc)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
