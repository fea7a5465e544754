"""--env_servers dns:NAME:PORTS, with a name whose addresses change."""

import subprocess

from support.commands import DEADLINE

LEARNER = """
import pathlib, sys, torchbeast
from support.agents import Uniform
from support.traced import Ledger

names, ledger = pathlib.Path("/etc/hosts"), Ledger()
others = names.read_text()
config = torchbeast.Config(
    env_servers="dns:envs:4431", num_actors=4, unroll_length=5, epochs=1, total_steps=10**9
)
print("starting", flush=True)
with torchbeast.Learner(agent=Uniform, config=config) as learner:
    def follow(addresses, words):
        names.write_text(others + "".join(f"{at} envs\\n" for at in addresses))
        ledger.follow(learner, lambda: words in (learner.run_dir / "out.log").read_text())
        ledger.follow(learner, lambda: ledger.has_stepped(range(4)))

    a, b = sys.argv[1:]
    follow([a, b], f"Using server {b}:4431, with 2 envs")
    follow([], "envs has no address")
    follow([b], f"Dropped server {a}:4431")
    ledger.follow(learner, lambda: ledger.has_stepped(range(4), lives=2))
assert learner.metrics["server_faults"] == 0
"""


def test_a_run_follows_the_addresses_of_a_name(network):
    servers = [network.add(name) for name in ("sim-a", "sim-b")]
    for host in servers:
        flags = ["--env", "support.traced:Traced", "--address", "0.0.0.0:4431", "--insecure"]
        host.start("polybeast_env", *flags)
    command = ["python", "-c", LEARNER, *(host.address for host in servers)]
    # Without it, glibc gives only the first address of a name in /etc/hosts.
    with network.hub.start(*command, env={"RESOLV_MULTI": "on"}, stdout=subprocess.PIPE) as learner:
        assert learner.stdout.readline()
        with network.names.open("a") as file:
            print(servers[0].address, "envs", file=file)
        assert learner.wait(DEADLINE) == 0
