"""Serves an env to learners. Ctrl-C or SIGTERM lets each group finish its step and close."""

import argparse
import asyncio
import logging
import signal
import sys
import time
from collections.abc import Sequence

from torchbeast.compat.flags import given_flags, make_parser, refuse_patches, spell_out
from torchbeast.envs.factory import EnvFactory
from torchbeast.errors import UsageError
from torchbeast.importing import lazy_exports
from torchbeast.protocol.access import read_access
from torchbeast.protocol.addresses import check_address, is_private, numbered_pipes
from torchbeast.server.child_server import Service, serve_team
from torchbeast.server.grpc_server import LOG_FORMAT, EnvServer
from torchbeast.settings.config import ServerConfig
from torchbeast.settings.flags import exit_on_error, parse_flags
from torchbeast.signals import STOP_SIGNALS, handle_signals

parser = make_parser("polybeast_env")
_HOMES = {
    "Env": "envs.old_gym:Mock",
    **dict.fromkeys(("create_env", "serve"), "compat.server"),
}
__getattr__ = lazy_exports("torchbeast", _HOMES)
__all__ = ["main", "parser"]
__all__ += _HOMES


def main(flags: argparse.Namespace | Sequence[str] | None = None) -> None:
    """Takes what `parser` returned, or a command line."""
    refuse_patches(globals())
    if isinstance(flags, argparse.Namespace):
        _serve(ServerConfig(**given_flags("polybeast_env", flags)))
        return
    argv = sys.argv[1:] if flags is None else flags
    with exit_on_error("polybeast_env"):
        argv = spell_out(argv, "polybeast_env")
        _serve(parse_flags(ServerConfig, "polybeast_env", __doc__, argv))


def _serve(config: ServerConfig) -> None:
    addresses, access = _addresses(config), read_access(config, is_server=True)
    if not (is_private(addresses[0]) or access.authorities or access.token or config.insecure):
        raise UsageError(
            f"Anyone who can reach {addresses[0]} could use this server. Give --token_file, or "
            "--tls_ca to check the learners' certificates, or allow that with --insecure."
        )
    if config.vector_env == "tensor":
        raise UsageError("A tensor env runs in the learner. Give it to polybeast, with no server.")
    factory = EnvFactory(config.env, config.env_kwargs, config.vector_env == "auto")
    factory.check()
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    if len(addresses) > 1:
        service = Service(factory.pack(), access, config.keepalive, logs_faults=True)
        asyncio.run(serve_team(service, addresses, _announce))
        return
    signals: set[bool] = set()
    handle_signals(lambda: signals.add(True))
    server = EnvServer(factory.pack(), addresses[0], access, config.keepalive)
    _announce([server.address])
    # Polls, because a signal that another thread takes would not end this thread's wait.
    while not signals:
        time.sleep(0.1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    server.stop()


def _announce(addresses: Sequence[str]) -> None:
    print("".join(f"Server listening on {address}\n" for address in addresses), end="", flush=True)


def _addresses(config: ServerConfig) -> list[str]:
    if config.address is None:
        return numbered_pipes(config.pipes_basename, config.num_servers or 4)
    if "pipes_basename" in config.model_fields_set:
        raise UsageError("Give --address or --pipes_basename, not both.")
    address, count = check_address(config.address, "--address"), config.num_servers or 1
    if address.startswith("unix:"):
        return [address] if count == 1 else numbered_pipes(address, count)
    host, _, first = address.rpartition(":")
    ports = (int(first) and int(first) + number for number in range(count))
    return [check_address(f"{host}:{port}", "--num_servers") for port in ports]


if __name__ == "__main__":
    main()
