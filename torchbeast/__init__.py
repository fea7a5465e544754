"""Reinforcement learning with a C++ actor pool, gRPC env servers and a PyTorch learner."""

import os
import sys
from typing import TYPE_CHECKING, Any

# gRPC's fork handlers break the children of an env that forks, as AsyncVectorEnv does.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def _hide_ctrl_c(kind: type[BaseException], *rest: Any) -> None:
    if kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, *rest)


# A command spends its first half second on imports, before it can catch anything.
_COMMANDS = ("polybeast", "polybeast_env", "polybeast_learner", "monobeast", "torchbeast")
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
if _program.rpartition("/")[2].partition(".")[0] in _COMMANDS and not _program.endswith(".py"):
    sys.excepthook = _hide_ctrl_c

# Names load on first use: importing torch takes seconds, and env servers never need it.
_HOMES = {
    "ActorCritic": "agents.actor_critic",
    "Agent": "agents.agent",
    "Categorical": "agents.distributions",
    "CollectiveError": "errors",
    "Config": "settings.config",
    "Encoder": "agents.encoder",
    "EnvError": "errors",
    "GRUCore": "agents.cores",
    "LSTMCore": "agents.cores",
    "Learner": "training",
    "Output": "agents.data",
    "PolicyHead": "agents.policy_head",
    "R2D2": "agents.r2d2",
    "Replay": "learning.replay",
    "Result": "training",
    "Rollout": "agents.data",
    "RunningNorm": "agents.normalization",
    "SAC": "agents.sac",
    "Sample": "learning.replay",
    "Step": "agents.data",
    "TransformerCore": "agents.cores",
    "UsageError": "errors",
    "appo_loss": "learning.losses",
    "collective": "collective",
    "impala_loss": "learning.losses",
    "load": "trained.policy",
    "make_core": "agents.cores",
    "read_logs": "trained.logs",
    "train": "training",
    "unroll": "agents.recurrence",
    "vtrace": "learning.vtrace",
}
__all__ = list(_HOMES)


from torchbeast.importing import lazy_exports as _lazy_exports  # noqa: E402

__getattr__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from torchbeast import collective as collective
    from torchbeast.agents.actor_critic import ActorCritic as ActorCritic
    from torchbeast.agents.agent import Agent as Agent
    from torchbeast.agents.cores import GRUCore as GRUCore
    from torchbeast.agents.cores import LSTMCore as LSTMCore
    from torchbeast.agents.cores import TransformerCore as TransformerCore
    from torchbeast.agents.cores import make_core as make_core
    from torchbeast.agents.data import Output as Output
    from torchbeast.agents.data import Rollout as Rollout
    from torchbeast.agents.data import Step as Step
    from torchbeast.agents.distributions import Categorical as Categorical
    from torchbeast.agents.encoder import Encoder as Encoder
    from torchbeast.agents.normalization import RunningNorm as RunningNorm
    from torchbeast.agents.policy_head import PolicyHead as PolicyHead
    from torchbeast.agents.r2d2 import R2D2 as R2D2
    from torchbeast.agents.recurrence import unroll as unroll
    from torchbeast.agents.sac import SAC as SAC
    from torchbeast.errors import CollectiveError as CollectiveError
    from torchbeast.errors import EnvError as EnvError
    from torchbeast.errors import UsageError as UsageError
    from torchbeast.learning.losses import appo_loss as appo_loss
    from torchbeast.learning.losses import impala_loss as impala_loss
    from torchbeast.learning.replay import Replay as Replay
    from torchbeast.learning.replay import Sample as Sample
    from torchbeast.learning.vtrace import vtrace as vtrace
    from torchbeast.settings.config import Config as Config
    from torchbeast.trained.logs import read_logs as read_logs
    from torchbeast.trained.policy import load as load
    from torchbeast.training import Learner as Learner
    from torchbeast.training import Result as Result
    from torchbeast.training import train as train


def __dir__() -> list[str]:
    return __all__
