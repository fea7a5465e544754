import collections
import sys

import nest
import pytest
import torch

Point = collections.namedtuple("Point", "x y")
NEST = [Point(1, 2), collections.OrderedDict(b=3, a=(), B=4), torch.Size([5]), {b"k": None}]


def test_containers_come_back_plain_and_sorted():
    result = nest.map(lambda leaf: [leaf], NEST)
    assert result == (([1], [2]), {"B": [4], "a": (), "b": [3]}, ([5],), {"k": [None]})
    assert [type(part) for part in (result, *result)] == [tuple, tuple, dict, tuple, dict]
    assert list(result[1]) == ["B", "a", "b"]
    assert nest.flatten(NEST) == [1, 2, 4, 3, 5, None]
    assert nest.pack_as(NEST, range(6)) == ((0, 1), {"B": 2, "a": (), "b": 3}, (4,), {"k": 5})
    assert nest.front(({}, NEST)) == 1


@pytest.mark.parametrize("leaf", [None, "text", {1}, range(2), torch.ones(2)])
def test_all_else_is_a_leaf_passed_by_reference(leaf):
    (found,) = nest.flatten(leaf)
    assert found is nest.front(leaf) is nest.pack_as(0, [leaf]) is leaf


def test_several_nests_map_together():
    assert nest.map_many(repr, (1, {"a": 2}), [3, {"a": 4}]) == ("[1, 3]", {"a": "[2, 4]"})
    assert nest.map_many2(pow, [2, (3,)], (4, [2])) == (16, (9,))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: nest.map(lambda x: 1 / x, [0]), ZeroDivisionError, "division"),
        (lambda: nest.flatten({1: 2}), RuntimeError, "keys"),
        (lambda: nest.map_many(sum), ValueError, "Expected at least one nest."),
        (lambda: nest.map_many2(pow, (1, 2), (1,)), ValueError, "same length but got 2 vs 1"),
        (lambda: nest.map_many(sum, {"a": 1, "b": 2}, {"a": 1}), ValueError, "but got 2 vs 1"),
        (lambda: nest.map_many2(pow, {"a": 1}, {"b": 1}), ValueError, "same keys"),
        (lambda: nest.map_many2(pow, (1,), {"a": 1}), ValueError, "nests don't match"),
        (lambda: nest.map_many2(pow, 1, (1,)), ValueError, "nests don't match"),
        (lambda: nest.pack_as((1, 2), [1]), ValueError, "Too few elements"),
        (lambda: nest.pack_as((1,), [1, 2]), ValueError, "didn't exhaust sequence"),
        (lambda: nest.pack_as((1,), iter([1])), TypeError, "sequence"),
        (lambda: nest.map(function=id, nest=1), TypeError, "positional"),
        (lambda: nest.front([()]), ValueError, "no leaves"),
    ],
)
def test_errors(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_no_reference_leaks():
    leaf = object()
    before = sys.getrefcount(leaf)
    for _ in range(100):
        nest.map_many2(max, *[nest.map(id, [leaf, {"a": leaf}])] * 2)
        nest.map_many(tuple, leaf, nest.front(nest.pack_as([0], nest.flatten({"a": leaf}))))
    assert sys.getrefcount(leaf) == before
