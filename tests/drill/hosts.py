"""The drill's servers, each in a network namespace of its own or all on loopback."""

import contextlib
import json
import signal
import subprocess

from support.commands import TESTS, command, free_port


def sh(*words, **options):
    subprocess.run(list(map(str, words)), check=True, timeout=30, **options)


@contextlib.contextmanager
def namespace(name):
    sh("ip", "netns", "add", name)
    try:
        sh("ip", "-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        sh("ip", "netns", "delete", name)


def wire_up(learner, server, number):
    """Returns the server's address: one kept for documentation (RFC 5737), with no way out."""
    near, far = f"192.0.2.{4 * number + 1}", f"192.0.2.{4 * number + 2}"
    device = f"to{number}"
    sh("ip", "-n", learner, "link", "add", device, "type", "veth", "peer", "eth0", "netns", server)
    for name, link, address in ((learner, device, near), (server, "eth0", far)):
        sh("ip", "-n", name, "address", "add", f"{address}/30", "dev", link)
        sh("ip", "-n", name, "link", "set", link, "up")
    return f"{far}:4431"


class Server:
    def __init__(self, folder, name=None, address=None):
        self.address = address or f"127.0.0.1:{free_port()}"
        self._prefix = ["ip", "netns", "exec", name] if name else []
        arguments = json.dumps({"tallies": str(folder / "tallies"), "delay": 0.001})
        flags = ["--env", "support.traced:Traced", "--env_kwargs", arguments]
        flags += ["--address", self.address, "--token_file", folder / "token"]
        self._command = self._prefix + command("polybeast_env", *flags)
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, cwd=TESTS, stdout=subprocess.DEVNULL)

    def strike(self, fault):
        if fault == "partition":
            chains = (
                f"chain {h} {{ type filter hook {h} priority 0; policy drop; }}"
                for h in ("input", "output")
            )
            self._nft("table inet drill {\n" + "\n".join(chains) + "\n}")
        else:
            numbers = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "restart": signal.SIGTERM}
            self._process.send_signal(numbers[fault])

    def mend(self, fault):
        if fault == "partition":
            self._nft("delete table inet drill")
        elif fault == "stop":
            self._process.send_signal(signal.SIGCONT)
        else:
            assert self._process.wait(60) == (0 if fault == "restart" else -signal.SIGKILL)
            self.start()

    def close(self):
        self._process.kill()
        self._process.wait()

    def _nft(self, script):
        sh(*self._prefix, "nft", "-f", "-", input=script, text=True)
