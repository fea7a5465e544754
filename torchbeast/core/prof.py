"""Times the parts of a loop."""

import collections
import timeit


class Timings:
    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._means: dict[str, float] = collections.defaultdict(float)
        self._squares: dict[str, float] = collections.defaultdict(float)  # About the mean.
        self.reset()

    def reset(self) -> None:
        self.last_time = timeit.default_timer()

    def time(self, name: str) -> None:
        """Books the seconds since the last mark, by Welford's method."""
        earlier = self.last_time
        self.reset()
        self._counts[name] += 1
        seconds = self.last_time - earlier
        offset = seconds - self._means[name]
        self._means[name] += offset / self._counts[name]
        self._squares[name] += offset * (seconds - self._means[name])

    def means(self) -> dict[str, float]:
        return self._means

    def vars(self) -> dict[str, float]:
        return {name: self._squares[name] / count for name, count in self._counts.items()}

    def stds(self) -> dict[str, float]:
        return {name: variance**0.5 for name, variance in self.vars().items()}

    def summary(self, prefix: str = "") -> str:
        means, stds = {name: self._means[name] for name in self._counts}, self.stds()
        total = sum(means.values())
        lines = [
            f"    {name}: {1000 * mean:.6f}ms +- {1000 * stds[name]:.6f}ms "
            f"({mean / (total or 1):.2%})"
            for name, mean in sorted(means.items(), key=lambda pair: -pair[1])
        ]
        return "\n".join([prefix, *lines, f"Total: {1000 * total:.6f}ms"])
