"""--write_profiler_trace: torch's profile of a run's first rollouts."""

import time
from collections.abc import Callable

from torch import profiler

# A whole run's would not fit in memory.
ROLLOUTS = 50


class Trace:
    def __init__(self, suffix: str, say: Callable[[str], None]) -> None:
        self._name = time.strftime(f"chrome-%Y%m%d-%H%M%S{suffix}.trace.gz")
        self._say, self._rollouts = say, 0
        # Acting has a thread of its own.
        every_thread = profiler._ExperimentalConfig(profile_all_threads=True)  # type: ignore[attr-defined]
        self._profile: profiler.profile | None = profiler.profile(experimental_config=every_thread)
        self._profile.start()

    def note_rollout(self) -> None:
        self._rollouts += 1
        if self._rollouts > ROLLOUTS:
            self.close()

    def close(self) -> None:
        if profile := self._profile:
            self._profile = None
            profile.stop()
            profile.export_chrome_trace(self._name)
            self._say(f"Wrote {self._name}, which ui.perfetto.dev opens.")
