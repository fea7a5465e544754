"""The settings that a user's loop changes, through `Learner.set`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.learning.update import Updater
from torchbeast.settings.changes import changes_from
from torchbeast.settings.config import SETTABLE, Config
from torchbeast.settings.presets import unused_settings


class LoopSettings:
    """A run's settings as they were at its start, and as they are now."""

    def __init__(self, config: Config, updaters: Sequence[Updater]) -> None:
        self.at_start = self.current = config
        self.changed: dict[str, Any] = {}
        self._of_agents = {updater: updater.agent.config for updater in updaters}

    def set(self, settings: Mapping[str, Any]) -> None:
        """Checks and converts them as flags are. It changes all of them or none."""
        for name in settings.keys() - SETTABLE:
            hint = did_you_mean(name, SETTABLE) * (name not in Config.model_fields)
            raise UsageError(
                f"{name} cannot change in a run.{hint} These can: {', '.join(SETTABLE)}."
            )
        given = Config(**settings)
        for warning in unused_settings(given, self.current):
            raise UsageError(warning)
        # As with a rate that is written into the optimiser.
        holds = (
            {"lr_schedule": "constant", "warmup_steps": 0} if "learning_rate" in settings else {}
        )
        self._apply(holds | given.model_dump(exclude_unset=True))

    def follow_agent(self) -> None:
        """An assignment to `agent.config` counts as a `set`."""
        for updater in self._of_agents:
            before, now = self._of_agents[updater], updater.agent.config
            if now is not before and isinstance(now, Config) and isinstance(before, Config):
                self.set({name: value for name, value in now if value != getattr(before, name)})

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """What the loop had set goes on, unless this start gives that setting a new value."""
        new = changes_from(checkpoint["flags"], self.at_start, ())
        self._apply({k: it for k, it in checkpoint.get("set_by_loop", {}).items() if k not in new})

    def as_columns(self) -> dict[str, float]:
        return {
            f"settings/{name}": value
            for name, value in self.changed.items()
            if isinstance(value, int | float)
        }

    def _apply(self, values: dict[str, Any]) -> None:
        self.changed = self.changed | values
        self.current = self.current.model_copy(update=values)
        for updater in self._of_agents:
            updater.configure(self.current, has_new_rate="learning_rate" in values)
            agent = updater.agent
            if isinstance(agent.config, Config):
                agent.config = self._of_agents[updater] = agent.config.model_copy(update=values)
