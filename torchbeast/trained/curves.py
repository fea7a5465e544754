"""Which runs make one curve, and what it is called."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbeast.runs.directory import METADATA
from torchbeast.runs.metadata import read_metadata
from torchbeast.settings.changes import INCIDENTAL
from torchbeast.settings.config import Config
from torchbeast.settings.presets import PRESETS

Settings = dict[str, Any]


def group_runs(logs: Sequence[Path]) -> list[tuple[str, list[Path]]]:
    """The label and the logs of each curve. A log with no settings beside it is its own."""
    groups: dict[str, list[Path]] = {}
    alone = []
    for log in logs:
        if (metadata := log.with_name(METADATA)).exists():
            settings = _complete(read_metadata(metadata)["args"])
            groups.setdefault(json.dumps(settings, sort_keys=True), []).append(log)
        else:
            alone.append((f"{log.parent.name}/{log.name}", [log]))
    labels = _labels([json.loads(key) for key in groups])
    return [*zip(labels, groups.values(), strict=True), *alone]


def _complete(saved: Settings) -> Settings:
    """An older run lacks the newer settings."""
    preset = PRESETS.get(saved.get("preset", ""), {})
    settings = Config().model_dump(mode="json") | preset | saved
    # Where torchrun started one learner, that is written out.
    settings["num_learners"] = settings["num_learners"] or 1
    return {name: value for name, value in settings.items() if name not in {"seed", *INCIDENTAL}}


def _labels(curves: list[Settings]) -> list[str]:
    def differs(name: str) -> bool:
        return any(curve.get(name) != curves[0].get(name) for curve in curves)

    def follows_preset(name: str) -> bool:
        return all(c.get(name) == _complete({"preset": c["preset"]}).get(name) for c in curves)

    every_name = sorted({name for curve in curves for name in curve} - {"env", "preset"})
    names = [name for name in every_name if differs(name) and not follows_preset(name)]
    # Another env mostly brings another preset, which is then not worth a word.
    if len({(c["env"], c["preset"]) for c in curves}) > len({c["env"] for c in curves}):
        names.insert(0, "preset")
    return [
        ", ".join([curve["env"], *(f"{name}={_as_text(curve.get(name))}" for name in names)])
        for curve in curves
    ]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
