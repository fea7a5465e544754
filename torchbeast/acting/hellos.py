"""What a learner asks of each group that it opens."""

import collections
import secrets

from torchbeast.config import Config
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.seeds import env_seed


class Hellos:
    def __init__(self, config: Config, resumes: int) -> None:
        self._config, self._resumes = config, resumes
        self._starts: collections.Counter[int] = collections.Counter()  # By env.

    def make(self, env_ids: range, crosses_network: bool) -> wire.Hello:
        """Each has new seeds, so that a restarted env does not play the same episodes again."""
        config = self._config
        features = {
            protocol.EPISODIC_LIFE: config.episodic_life,
            protocol.FRAME_STACKS: crosses_network,
        }
        seeds = [env_seed(config.seed, env, self._resumes, self._starts[env]) for env in env_ids]
        self._starts.update(env_ids)
        return wire.Hello(
            version=protocol.VERSION,
            id=secrets.token_hex(16),
            features=[name for name, is_wanted in features.items() if is_wanted],
            env_indices=env_ids,
            seeds=seeds,
            info_keys=dict.fromkeys(config.info_keys),
        )
