"""How many episodes are played, and what they add up to."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbeast.config import Config
from torchbeast.envs.tasks import Tasks
from torchbeast.errors import EnvError
from torchbeast.evaluation.episodes import Episode
from torchbeast.journal import last_line

_MAX_DEFAULT_ENVS = 32


def count_envs(config: Config, vector_size: int = 1) -> tuple[int, int]:
    """The number of envs, and of episodes in each. Their product is at least --eval_episodes.

    Each task gets whole vector envs of `vector_size`.
    """
    num_tasks = len(Tasks.names_in(config.env))
    of_each_task = math.ceil(config.eval_episodes / num_tasks)
    if config.eval_num_actors:
        envs_of_each = math.ceil(config.eval_num_actors / num_tasks)
    else:
        most = max(1, min(_MAX_DEFAULT_ENVS, config.num_actors) // num_tasks)
        most = min(most, of_each_task)
        envs_of_each = max(count for count in range(1, most + 1) if of_each_task % count == 0)
        # The exact number of episodes is not worth more than half the envs.
        if 2 * envs_of_each < most:
            envs_of_each = math.ceil(of_each_task / math.ceil(of_each_task / most))
    envs_of_each += -envs_of_each % vector_size
    return envs_of_each * num_tasks, math.ceil(of_each_task / envs_of_each)


def summarise(episodes: Sequence[Episode], tasks: Tasks) -> dict[str, Any]:
    """As JSON data. The pooled figures, and `tasks` with the same for each if there are several.

    Raises EnvError if faults have cut most of the episodes.
    """
    faults = [episode.fault for episode in episodes if episode.fault]
    if 2 * len(faults) > len(episodes):
        raise EnvError(
            f"{len(faults)} of {len(episodes)} episodes were lost to faults, so there is no "
            f"score. The last time, {faults[-1]}"
        )
    episodes = sorted(episodes, key=lambda episode: episode.env_id)
    by_task = {
        name: [e for e in episodes if tasks.of(e.env_id) == task]
        for task, name in enumerate(tasks.names)
    }
    pooled = _figures(episodes, list(by_task.values()))
    pooled["last_fault"] = last_line(faults[-1]) if faults else None
    if len(by_task) == 1:
        return pooled
    return pooled | {"tasks": {name: _figures(own, [own]) for name, own in by_task.items()}}


def _figures(episodes: Sequence[Episode], by_task: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    mean, interval = statistics.fmean(returns), None
    if min(map(len, by_task)) > 1:
        radius = _radius([[episode.total_reward for episode in own] for own in by_task])
        interval = [mean - radius, mean + radius]
    return {
        "mean_return": mean,
        "ci95": interval,
        "episodes": len(episodes),
        "cut_episodes": sum(episode.is_cut for episode in episodes),
        "lost_episodes": sum(bool(episode.fault) for episode in episodes),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
    }


def _radius(by_task: Sequence[Sequence[float]]) -> float:
    """Each task's count is fixed, so the gaps between the tasks' means are no uncertainty."""
    counts = np.array([len(returns) for returns in by_task])
    variances = np.array([np.var(returns, ddof=1) for returns in by_task]) * counts
    if not (total := variances.sum()):
        return 0.0
    freedom = 1 / ((variances / total) ** 2 / (counts - 1)).sum()  # Welch and Satterthwaite's.
    return float(student_quantile(0.975, freedom) * total**0.5 / counts.sum())


def student_quantile(probability: float, freedom: float) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(-np.pi / 2, np.pi / 2, 200_001)
    cumulative = (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return freedom**0.5 * math.tan(np.interp(probability, cumulative / cumulative[-1], edges[1:]))
