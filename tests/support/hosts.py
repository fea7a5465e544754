"""Hosts on one machine: each has its own network, name and processes. Making them needs root."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from support.commands import DEADLINE, TESTS, wait_until


class Host:
    """It has no route to anything but the other hosts of its `Network`."""

    def __init__(self, network, name):
        self.name, self._network = name, network
        self.address = network.address_of(name)
        self.folder = network.folder / name  # As its own disk.
        self.folder.mkdir()
        self._holder = None

    def boot(self):
        script = f"hostname {self.name}; mount --bind {self._network.names} /etc/hosts"
        script += "; ip link set lo up; echo; while :; do sleep 1000 & wait; done"
        self._holder = subprocess.Popen(
            [
                *("unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"),
                *("sh", "-ec", script),
            ],
            stdout=subprocess.PIPE,
        )
        with self._holder.stdout as output:
            assert output.readline()
        (self._first,) = psutil.Process(self._holder.pid).children()
        self._port = self._network.plug_in(self, self._first.pid)
        return self

    def kill(self):
        """Every process ends at once, and the kernel closes their sockets."""
        if self._holder:
            self._holder.kill()
            self._holder.wait()
            wait_until(lambda: not is_alive(self._first))
            self._holder = None

    def cut_off(self):
        """Its packets vanish."""
        self._network.hub.run("ip", "link", "set", self._port, "nomaster")

    def reconnect(self):
        self._network.hub.run("ip", "link", "set", self._port, "master", "br0")

    def start(self, *command, env=None, cwd=TESTS, **options):
        """Its process is nsenter's. `find` gives the command's own."""
        variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "HOME": str(self.folder)}
        enter = ["nsenter", "--target", self._first.pid, "--net", "--uts", "--pid", "--mount"]
        words = map(str, [*enter, f"--wd={cwd}", *command])
        variables = os.environ | variables | self._network.variables | (env or {})
        return subprocess.Popen(list(words), env=variables, text=True, **options)

    def run(self, *command, **options):
        """Returns what it prints."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        with self.start(*command, **options) as process:
            try:
                output, _ = process.communicate(timeout=DEADLINE)
            finally:
                process.kill()
        assert process.returncode == 0, output
        return output

    def commands(self):
        return self.run("ps", "-ewwo", "args")


class Network(contextlib.AbstractContextManager):
    """Its `hub` is a host that holds the bridge."""

    def __init__(self, folder, **variables):
        self.folder, self.variables = folder, variables
        self.names = folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self._hosts, self._num_ports = [], 0
        self.hub = None
        self.hub = self.add("hub")

    def add(self, name):
        self._hosts.append(host := Host(self, name))
        return host.boot()

    def address_of(self, name):
        # Kept for documentation (RFC 5737).
        address = f"192.0.2.{len(self._hosts) + 1}"
        with self.names.open("a") as file:
            print(address, name, file=file)
        return address

    def plug_in(self, host, pid):
        port = f"port{self._num_ports}"
        self._num_ports += 1
        if self.hub is None:
            host.run("ip", "link", "add", device := "br0", "type", "bridge")
        else:
            device, ends = "eth0", ("netns", self.hub._first.pid, "type", "veth", "peer", "eth0")
            words = ["ip", "link", "add", port, *ends, "netns", pid]
            subprocess.run(list(map(str, words)), check=True, timeout=DEADLINE)
            self.hub.run("ip", "link", "set", port, "master", "br0", "up")
        # It keeps its hardware address when it boots again, as a machine does.
        hardware = f"02:00:00:00:00:{int(host.address.split('.')[-1]):02x}"
        host.run("ip", "link", "set", "dev", device, "address", hardware, "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", device)
        return port

    def __exit__(self, *_):
        for host in reversed(self._hosts):
            host.kill()


def find(entered):
    """The process that `Host.start` has started."""
    wait_until(psutil.Process(entered.pid).children)
    return psutil.Process(entered.pid).children()[0]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
