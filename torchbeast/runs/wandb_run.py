"""Weights & Biases. Its own variables, such as WANDB_MODE and WANDB_ENTITY, apply."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbeast.runs.trackers import Values


class WeightsAndBiases:
    def __init__(self, run_dir: Path, metadata: Mapping[str, Any]) -> None:
        import wandb

        settings = metadata["args"]
        # The same for a resume, and another for a new run under an old name.
        identity = f"{metadata['xpid']} {metadata['date_start']}"
        self._run = wandb.init(
            project=settings["wandb_project"],
            name=metadata["xpid"],
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            resume="allow",
            reinit="create_new",
            dir=run_dir,
            config=settings,
            allow_val_change=True,
            # Its own metadata has the command line, with any secret.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )
        # Its own step may not go back, as ours does on a resume after a kill.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Values) -> None:
        self._run.log({"step": step, **{name: _as_logged(it) for name, it in values.items()}})

    def close(self, is_successful: bool) -> None:
        self._run.finish(exit_code=int(not is_successful))


def _as_logged(value: Any) -> Any:
    import wandb

    return wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
