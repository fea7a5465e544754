"""What a learner asks of each group that it opens."""

import collections
import secrets

from torchbeast.config import Config
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.options import encode_options
from torchbeast.envs.seeds import env_seed
from torchbeast.envs.tasks import Tasks


class Hellos:
    def __init__(self, config: Config, tasks: Tasks, resumes: int) -> None:
        self._config, self._tasks, self._resumes = config, tasks, resumes
        self.env_options = encode_options(config.env_options)
        self._starts: collections.Counter[int] = collections.Counter()  # By env.

    def make(self, env_ids: range, crosses_network: bool) -> wire.Hello:
        """Each has new seeds, so that a restarted env does not play the same episodes again."""
        config = self._config
        features = {
            protocol.EPISODIC_LIFE: config.episodic_life,
            protocol.FRAME_STACKS: crosses_network,
            protocol.OPTIONS: True,
        }
        seeds = [env_seed(config.seed, env, self._resumes, self._starts[env]) for env in env_ids]
        self._starts.update(env_ids)
        return wire.Hello(
            version=protocol.VERSION,
            id=secrets.token_hex(16),
            features=[name for name, is_wanted in features.items() if is_wanted],
            env_indices=env_ids,
            seeds=seeds,
            tasks=map(self._tasks.of, env_ids) if len(self._tasks.names) > 1 else (),
            options=self.env_options,
            info_keys=dict.fromkeys(config.info_keys),
        )
