"""Serves an env to learners, until Ctrl-C or SIGTERM."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from torchbeast.command_line import exit_on_error, parse_flags
from torchbeast.config import ServerConfig
from torchbeast.envs.addresses import check_address
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.local_server import FROM_LEARNER, serve_learner
from torchbeast.envs.server import EnvServer
from torchbeast.errors import UsageError


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    with exit_on_error("polybeast_env"):
        if argv and argv[0] == FROM_LEARNER:
            serve_learner(os.fdopen(int(argv[1]), "rb"))
        else:
            _serve(parse_flags(ServerConfig, "polybeast_env", __doc__, argv))


def _serve(config: ServerConfig) -> None:
    address = _address(config)
    factory = EnvFactory(config.env, config.env_kwargs, config.vector_env == "auto")
    factory.check()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = EnvServer(factory, address)
    try:
        print(f"Server listening on {server.address}", flush=True)
        server.wait()
    except KeyboardInterrupt:
        server.stop()


def _address(config: ServerConfig) -> str:
    if config.pipes_basename is None:
        return check_address(config.address, "--address")
    if "address" in config.model_fields_set:
        raise UsageError("Give --address or --pipes_basename, not both.")
    if not config.pipes_basename.startswith("unix:"):
        raise UsageError("--pipes_basename must begin with unix:, as unix:/tmp/polybeast does.")
    return f"{config.pipes_basename}.0"


if __name__ == "__main__":
    main()
