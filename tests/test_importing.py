import gc

from torchbeast.importing import without_gc


def test_what_is_made_without_gc_is_old_but_can_still_be_collected():
    with without_gc():
        made = []
    assert gc.isenabled()
    assert any(each is made for each in gc.get_objects(generation=2))


def test_what_a_user_has_frozen_stays_so():
    gc.freeze()
    try:
        with without_gc():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
