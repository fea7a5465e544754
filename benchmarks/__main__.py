"""Measures each workload in steps a second, against the ceiling and the peers of the same run."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import comparison, games, gpu, links, reports, time_to_score
from benchmarks.peers.catalog import PEERS
from benchmarks.peers.install import PEERS_DIR, Installed, install
from benchmarks.processes import MeasurementError, in_fresh_process
from benchmarks.workloads import OWN_WORKLOADS, WORKLOADS

_WITH_PEERS = [*WORKLOADS, *OWN_WORKLOADS, "solve", "pool", "links"]
_BY_DEFAULT = [*WORKLOADS, *OWN_WORKLOADS, "tensor", "team", "self-play", "solve", "sync", "scale"]
_ON_REQUEST = ["pool", "links", "soak", "learn"]


def main() -> None:
    flags = parse_flags()
    if flags.gpu and not in_fresh_process(gpu.has_gpu):
        sys.exit("--gpu needs a CUDA GPU, and PyTorch finds none here.")
    # What is measured runs in sessions of its own, which only an orderly exit ends.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    peers = [
        install(peer, flags.peers_dir) for peer in PEERS if flags.peers or "learn" in flags.names
    ]

    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.2f}")
    for name in ["gpu"] if flags.gpu else flags.names or (_WITH_PEERS if peers else _BY_DEFAULT):
        before = psutil.cpu_times()
        for index, line in enumerate(
            report(name, flags, peers if flags.peers or name == "learn" else [])
        ):
            print(line if index else f"{name}: {line}", flush=True)
        warn_of_steal(before)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    names = f"{', '.join(_BY_DEFAULT)} (the default), or {', '.join(_ON_REQUEST)}"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--seconds", type=float, default=15, help="of each measurement [15]")
    parser.add_argument("--repeats", type=int, default=3, help="of each side, in turn [3]")
    parser.add_argument("--seeds", type=int, nargs="+", help="of solve [1-5] and learn [1-3]")
    tasks = list(time_to_score.SCORES)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks, help="of learn [all]")
    parser.add_argument("--limit", type=float, default=900, help="seconds for a run of learn [900]")
    mode = parser.add_mutually_exclusive_group()
    peer_names = " and ".join(peer.name for peer in PEERS)
    about_peers = f"also against {peer_names}; by default {', '.join(_WITH_PEERS)}"
    mode.add_argument("--peers", action="store_true", help=about_peers)
    mode.add_argument("--deterministic", action="store_true", help="against ordinary runs instead")
    mode.add_argument("--gpu", action="store_true", help="Pong and tensor on a GPU, in ten minutes")
    parser.add_argument(
        "--peers_dir",
        type=Path,
        default=PEERS_DIR,
        help="where the peers are installed [$TORCHBEAST_PEERS_DIR, or build/peers]",
    )
    parser.add_argument("--soak_env", default="ALE/Pong-v5", help="[ALE/Pong-v5]")
    flags = parser.parse_intermixed_args()
    if unknown := set(flags.names) - {*_BY_DEFAULT, *_ON_REQUEST}:
        parser.error(f"there is no workload {min(unknown)}; see --help")
    if flags.gpu and flags.names:
        parser.error(f"--gpu has its own workloads; drop {flags.names[0]}")
    if not flags.seconds > 0 or flags.repeats < 1:
        parser.error("--seconds and --repeats must be above 0")
    return flags


def report(name: str, flags: argparse.Namespace, peers: Sequence[Installed]) -> Iterator[str]:
    effort = flags.seconds, flags.repeats
    match name:
        case "gpu":
            return gpu.report_gpu(WORKLOADS["pong"], *effort)
        case "solve" if peers:
            return comparison.report_solve_against(peers, flags.seeds or range(1, 6))
        case "solve":
            return reports.report_solve(flags.seeds or range(1, 6))
        case "learn":
            return time_to_score.report_learn(
                flags.tasks, peers, flags.seeds or (1, 2, 3), flags.limit
            )
        case "tensor":
            from benchmarks.tensor import report_tensor  # It imports torch.

            return report_tensor(*effort)
        case "team":
            return games.report_team(*effort)
        case "self-play":
            return games.report_self_play(*effort)
        case "pool":
            return links.report_pool(*effort)
        case "links":
            return links.report_links(*effort)
        case "sync":
            return reports.report_sync(*effort)
        case "scale":
            return reports.report_scale(*effort)
        case "soak":
            return reports.report_soak(flags.soak_env)
        case _ if name in OWN_WORKLOADS:
            return comparison.report_own(name, *effort, peers)
        case _ if flags.deterministic:
            return reports.report_determinism(name, *effort)
    return comparison.report_rate(name, *effort, peers)


def warn_of_steal(before: Any) -> None:
    """A virtual machine loses time to its neighbours. Rates pay for that, and ceilings do not."""
    now = psutil.cpu_times()
    if (share := (now.steal - before.steal) / (sum(now) - sum(before))) > 0.02:
        print(f"  Not an idle machine: its host took {share:.0%} of the time.", flush=True)


if __name__ == "__main__":
    try:
        main()
    except MeasurementError as error:
        sys.exit(str(error))
