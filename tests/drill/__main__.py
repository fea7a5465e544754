"""Kills, stops, cuts off and restarts env servers, or learners, during one run, and checks it."""

import argparse
import collections
import contextlib
import os
import random
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support.hosts import Network
from support.traced import Ledger

from drill import learners
from drill.hosts import Server, namespace, wire_up

SERVERS, ENVS_EACH, UNROLL = 4, 4, 10


def main():
    parser = argparse.ArgumentParser("scripts/drill", description=__doc__)
    parser.add_argument("victims", nargs="?", choices=["servers", "learners"], help="[both]")
    parser.add_argument("--faults", type=int, help="[100 of servers, 20 of learners]")
    parser.add_argument("--seed", type=int, default=0, help="[0]")
    parser.add_argument("--step_timeout", type=float, default=1, help="[1]")
    parser.add_argument(
        "--loopback", action="store_true", help="needs no root; has only servers, and no partitions"
    )
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.victims != "servers" and not (flags.loopback or flags.inside):
        if os.geteuid() != 0 or not shutil.which("ip"):
            parser.error("this needs root and iproute2, or --loopback")
        with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
            learners.drill(network, flags.faults or 20, flags.seed)
    if flags.victims == "learners":
        return
    flags.faults = flags.faults or 100
    if not (flags.loopback or flags.inside):
        if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
            parser.error("this needs root, iproute2 and nftables, or --loopback")
        with namespace(f"torchbeast-{os.getpid()}") as name:
            again = [sys.executable, "-m", "drill", *sys.argv[1:], "--inside", name]
            sys.exit(subprocess.call(["ip", "netns", "exec", name, *again]))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tallies").mkdir()
        (folder / "token").write_text(secrets.token_hex())
        servers = []
        for number in range(SERVERS):
            name = flags.inside and stack.enter_context(namespace(f"{flags.inside}-{number}"))
            server = Server(folder, name, name and wire_up(flags.inside, name, number))
            servers.append(stack.enter_context(contextlib.closing(server)))
        drill(flags, folder, servers)


def drill(flags, folder, servers):
    from support.agents import Uniform

    import torchbeast

    ledger, every_env = Ledger(), range(SERVERS * ENVS_EACH)

    class Checking(Uniform):
        def loss(self, rollout):
            ledger.add(rollout)
            return super().loss(rollout)

    def train_until(condition):
        start = time.monotonic()
        for rollout in learner.rollouts():
            learner.update(rollout)
            if condition():
                return time.monotonic() - start
            assert time.monotonic() - start < 120, log.read_text()
        raise KeyboardInterrupt

    config = torchbeast.Config(
        env_servers=[server.address for server in servers],
        token_file=folder / "token",
        step_timeout=flags.step_timeout,
        num_actors=len(every_env),
        batch_size=8,
        epochs=1,  # The ledger counts each step that reaches the loss.
        minibatches=1,
        unroll_length=UNROLL,
        total_steps=10**12,
        seed=flags.seed,
        savedir=folder,
        disable_cuda=True,
    )
    kinds = ["kill", "stop", "restart", *["partition"] * (not flags.loopback)]
    chance, times, usage = random.Random(flags.seed), collections.defaultdict(list), []
    faults = (kinds * flags.faults)[: flags.faults]
    chance.shuffle(faults)
    with torchbeast.Learner(agent=Checking, config=config) as learner:
        log, process = learner.run_dir / "out.log", psutil.Process()
        train_until(lambda: ledger.has_stepped(every_env))
        for fault in faults:
            server = servers[number := chance.randrange(SERVERS)]
            envs = every_env[number * ENVS_EACH :][:ENVS_EACH]
            lives, lost = (
                {env: len(ledger.lives[env]) for env in envs},
                f"Lost server {server.address}",
            )
            losses = log.read_text().count(lost)
            server.strike(fault)
            notice = train_until(lambda n=losses, words=lost: log.read_text().count(words) > n)
            mended_at = time.monotonic()
            server.mend(fault)
            train_until(lambda had=lives: all(len(ledger.lives[e]) > had[e] for e in had))
            times[fault].append((notice, time.monotonic() - mended_at))
            train_until(lambda: ledger.has_stepped(every_env))
            usage.append((process.num_fds(), process.memory_info().rss / 1e6))
    report(ledger, folder, times, usage)


def report(ledger, folder, times, usage):
    print(f"{len(usage)} faults. {ledger.steps.total():,} transitions reached the loss, all right.")
    for fault, pairs in sorted(times.items()):
        notice, recover = (
            f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})"
            for seconds in zip(*pairs, strict=True)
        )
        print(f"{fault}, {len(pairs)} times: noticed in {notice}, back in the loss in {recover}")

    # Each env counted its own steps. The last life of each still had columns on their way.
    missing = []
    for tally in (folder / "tallies").iterdir():
        env, life = map(int, tally.name.split("-"))
        if life != ledger.lives[env][-1]:
            missing.append(int.from_bytes(tally.read_bytes()) - ledger.steps[env, life])
    print(f"Steps that the loss never saw: {min(missing)} to {max(missing)} a fault")
    assert set(missing) <= {0, 1}

    quarter = max(1, len(usage) // 4)
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))]
        for part in (usage[:quarter], usage[-quarter:])
    )
    print(f"Descriptors {early[0]:.0f}, then {late[0]:.0f}.")
    print(f"RSS {early[1]:.0f} MB, then {late[1]:.0f}.")
    assert late[0] <= early[0] + 4
    assert late[1] <= early[1] * 1.05


if __name__ == "__main__":
    main()
