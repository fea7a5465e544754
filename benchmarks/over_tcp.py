"""Swaps a run's local servers for as many `polybeast_env` processes on TCP loopback."""

import subprocess
import sys
from typing import Any

from torchbeast.settings import presets
from torchbeast.settings.sizes import count_cores, fleet_size


def with_tcp_servers(settings: dict[str, Any]) -> dict[str, Any]:
    """The servers end with this process's session."""
    sized = settings | fleet_size(settings, is_alone=True)
    config = presets.complete(sized)
    command = [sys.executable, "-m", "torchbeast.polybeast_env", "--address", "127.0.0.1:0"]
    command += ["--env", config.env, "--vector_env", config.vector_env]
    servers = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for _ in range(config.num_servers or count_cores())
    ]
    # The launcher's deadline bounds these reads.
    addresses = [server.stdout.readline().split()[-1] for server in servers if server.stdout]
    return sized | {"env_servers": addresses, "num_servers": None, "vector_env": "auto"}
