"""How a side talks to the process that launched it. processes.py is the other end."""

import json
import os
import signal
import threading
import time
from pathlib import Path

# A line for each episode of a peer: when it ended, and its return.
EPISODES_FILE = "episodes.txt"


def tell(event: str, **values: object) -> None:
    """Leaves a file in the current folder."""
    draft = Path(f"{event}.draft")
    draft.write_text(json.dumps({"time": time.time(), **values}))
    draft.rename(f"{event}.json")


def end_with_launcher() -> None:
    """A side trains until it is stopped, so it must not outlive a launcher that is killed."""

    def watch() -> None:
        os.read(0, 1)  # The launcher holds this pipe, and never writes to it.
        os.killpg(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
