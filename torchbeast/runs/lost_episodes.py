"""Ends a run whose envs fail so often that its score would be that of the survivors."""

import operator

from torchbeast.errors import EnvError
from torchbeast.runs.metrics import Metrics

# Judged over this many episodes at most, so that an env that breaks late is noticed.
_WINDOW_EPISODES = 1000
# The least faults, and the share of the episodes that may be lost to them. So many cannot be
# chance. A run that has ended can gather no more.
_WHILE_RUNNING, _AT_THE_END = (20, 0.25), (5, 0.5)
# Faults that are rarer than this are survived, though an env whose episodes never end loses all.
_RARE_STEPS = 10_000


class LostEpisodes:
    """The counts change only as a row is made, so all learners decide alike."""

    def __init__(self, num_envs: int, metrics: Metrics) -> None:
        self._num_envs, self._metrics = num_envs, metrics
        self._start = self._counts()

    def check(self, is_last: bool) -> EnvError | None:
        """Returns the error that should end the run, if any."""
        lost, ended, steps, faults = map(operator.sub, self._counts(), self._start)
        fewest, share = _AT_THE_END if is_last else _WHILE_RUNNING
        # The episodes that are under way may yet end.
        is_most = lost > share * (lost + ended + self._num_envs * (not is_last or not ended))
        if not (is_most and faults >= steps / _RARE_STEPS):
            if lost + ended >= max(_WINDOW_EPISODES, 4 * self._num_envs):
                self._start = self._counts()
        elif faults >= fewest:
            return EnvError(
                f"{lost} of the last {lost + ended} episodes were lost to faults, so a score "
                f"would count only the survivors. The last time, {self._metrics.last_fault}"
            )
        return None

    def _counts(self) -> tuple[int, int, int, int]:
        metrics = self._metrics
        faults = metrics.env_faults + metrics.server_faults
        return metrics.lost_episodes, metrics.episodes, metrics.steps, faults
