"""The rank table, and which rank a process takes."""

import json
import socket

import pytest

from torchbeast import Config, UsageError
from torchbeast.settings.placement import MAX_BYTES, Entry, find_place, read_rank_table

HERE = socket.gethostname()
TABLE = [
    {"rank": 3, "host": HERE, "device": "cuda:1", "env_servers": ["e:1", "unix:/s"]},
    {"rank": 0, "host": "elsewhere", "device": "cuda:0"},
    {"rank": 1, "host": HERE, "device": "cuda:0"},
    {"rank": 2, "host": "elsewhere"},
]


@pytest.fixture
def write(tmp_path):
    def write(table):
        path = tmp_path / "table.json"
        path.write_bytes(table if isinstance(table, bytes) else json.dumps(table).encode())
        return str(path)

    return write


@pytest.fixture
def place(write, monkeypatch):
    def place(ranks, table=TABLE, **settings):
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        for name, value in zip(names, ranks, strict=False):
            monkeypatch.setenv(name, str(value))
        return find_place(Config(rank_table=table and write(table), **settings))

    return place


def test_the_table_overrules_the_order_in_which_hosts_arrived(place):
    found = place((1, 4, 1, 2))
    assert (found.rank, found.device, found.env_servers) == (3, "cuda:1", ("e:1", "unix:/s"))


def test_a_rank_that_was_started_by_hand_keeps_its_number(place):
    assert place((1, 4)).device == "cuda:0"


@pytest.mark.parametrize(
    ("ranks", "settings", "words"),
    [
        ((0, 3, 0, 2), {}, "has 4 ranks, but 3 were started"),
        ((0, 4, 0, 1), {}, "has 2 ranks on this host"),
        ((), {}, "has ranks on elsewhere.*under torchrun on each host"),
        ((4, 4), {}, "RANK is 4 and WORLD_SIZE is 4"),
        ((0, 4, 0, 2), {"num_learners": 4}, "torchrun started 2 on this host"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused(place, ranks, settings, words):
    with pytest.raises(UsageError, match=words):
        place(ranks, **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_reads_as_people_save_it(write, encoding):
    text = (
        '\r\n[{"Rank": 0,\r\n\r\n"HOST": "Node-A ", "Device": "CUDA:0", "env_servers": null}]\r\n'
    )
    assert read_rank_table(write(text.encode(encoding)), False) == [Entry(0, "node-a", "cuda:0")]


def test_all_that_is_wrong_is_named_at_once(write):
    table = [
        {"rank": 0, "host": "a", "device": "cuda:0"},
        {"rank": 0, "host": "a", "device": "gpu0"},
        {"rank": 2, "host": "a", "device": "cuda:0"},
        {"rank": "3", "env_server": [], "env_servers": ["a"]},
    ]
    with pytest.raises(UsageError) as caught:
        read_rank_table(write(table), may_share_devices=False)
    for words in (
        "entry 2: device must be like cuda:0",
        "entry 4: there is no key 'env_server'. Did you mean env_servers?",
        "entry 4: rank must be a whole number",
        "entry 4: host must be",
        "'a' is not an address",
        "rank 0 comes 2 times",
        "rank 1 is missing",
        "ranks 0 and 2 share cuda:0 of a",
    ):
        assert words in str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "Expecting value"),
        (b'{"rank": 0}', "not a list"),
        (b'[{"rank": 0, "Rank": 1}]', "'rank' twice"),
        (b"[" * 10**5, "recursion"),
        (b" " * (MAX_BYTES + 1), "over 16 MiB"),
    ],
    ids=["empty", "object", "doubled", "deep", "large"],
)
def test_a_file_that_is_no_table_gets_an_example(write, data, words):
    with pytest.raises(UsageError, match=f"{words}.*Write it as"):
        read_rank_table(write(data), may_share_devices=False)
