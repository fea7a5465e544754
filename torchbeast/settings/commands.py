"""The flags of the commands under `torchbeast`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from torchbeast.settings.config import (
    AccessSettings,
    Arguments,
    Config,
    Count,
    Natural,
    Options,
    PathText,
    Seconds,
    Servers,
    Settings,
    split_commas,
)

# Marks a flag that may stand alone, and is then "".
PATH_IS_OPTIONAL = object()

_DIAGNOSTICS = (
    *("mean_episode_return", "entropy", "approx_kl"),
    *("clip_fraction", "explained_variance", "mean_policy_lag"),
)


def _as_columns(value: Any) -> Any:
    typed = split_commas(value)
    parts = (_DIAGNOSTICS if name == "diagnostics" else [name] for name in typed)
    return tuple(dict.fromkeys(name for part in parts for name in part))


def _as_hosts(text: str) -> str:
    match = re.fullmatch(r"([0-9]{1,4})(?::([0-9]{1,4}))?", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 1024:
        raise ValueError("write MIN:MAX or one number, from 1 to 1024")
    return f"{match[1]}:{match[2] or match[1]}"


class _RunSettings(Settings):
    """Run"""

    savedir: PathText = Config.model_fields["savedir"].default
    """The folder in which RUN is an --xpid."""


class _PolicySettings(_RunSettings):
    """Policy"""

    greedy: bool = False
    """Take the most likely action in place of a sampled one."""
    agent: str | None = None
    """Where the run's custom agent is now, as module:Class."""
    agent_kwargs: Arguments = Field(default={})
    """A JSON object of its arguments, or of only the secret ones. By default, the run's."""


class _EpisodeSettings(Settings):
    """Evaluation"""

    episodes: Count = 100
    """Episodes to play, rounded up so that every env plays equally many. With --video, 3."""
    max_episode_steps: Count = 30_000
    """Steps after which an episode is cut, and counted with its return so far."""
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    """Seeds the envs and the actions."""
    as_json: Annotated[bool, Field(alias="json")] = False
    """Print one JSON object."""
    video: Annotated[str | None, PATH_IS_OPTIONAL] = None
    """Record the episodes, as .mp4, .webm or .gif. By default model.mp4, beside model.tar."""


class _OpponentSettings(Settings):
    """Players"""

    against: PathText | None = None
    """random, or a run, to play from each seat equally often. Several RUNs play each other."""


class _PlaceSettings(Settings):
    """Envs"""

    env: str | None = None
    """Another env with the same spaces, as polybeast takes it."""
    env_kwargs: Arguments = Field(default={})
    """A JSON object of arguments for the env's constructor. By default, the run's."""
    env_options: Options = Field(default={})
    """A JSON object that every reset gets as `options`. By default, --eval_env_options."""
    num_actors: Annotated[Count, Field(le=2**20)] | None = None
    """Envs that play. By default, up to 32."""
    num_servers: Annotated[Natural, Field(le=1024)] | None = None
    """Server processes; 0 steps envs in this one. By default one a core, to 16."""
    env_servers: Servers = ()
    """Running servers to use. By default, those of the run, unless --env is given."""
    disable_cuda: bool = False
    """Use the CPU even if there is a GPU."""


class EvalCommand(
    AccessSettings, _PlaceSettings, _PolicySettings, _OpponentSettings, _EpisodeSettings
):
    pass


class ExportCommand(_PolicySettings):
    """Export"""

    policy: str | None = None
    """For an env with players, the name of a policy, or of one player."""
    output: PathText | None = None
    """The .pt2 or .onnx file to write. By default model.pt2 or model-POLICY.pt2, in the run."""


class LaunchCommand(Settings):
    """Job"""

    rendezvous: str | None = None
    """HOST:PORT of `torchbeast rendezvous`, or a free port of a host that stays in the job."""
    hosts: Annotated[str, AfterValidator(_as_hosts)] = "1:8"
    """The fewest and the most hosts that train together, as MIN:MAX, or their one number."""
    num_learners: Annotated[Count, Field(le=1024)] | None = None
    """Learners on this host. By default one for each GPU, or one."""
    job: PathText = "torchbeast"
    """A name that keeps this job apart from others at the same rendezvous."""
    max_restarts: Natural = 3
    """How often in a row the learners may fail while the hosts stay the same."""
    collective_timeout: Seconds = 900.0
    """Seconds to wait for the rendezvous and enough hosts, and for the learners to stop."""


class SlurmCommand(Settings):
    """Job"""

    num_learners: Annotated[Count, Field(le=1024)] | None = None
    """Learners on each of their nodes. By default one for each GPU, or one."""


class RendezvousCommand(Settings):
    """Rendezvous"""

    address: str = "127.0.0.1:29400"
    """This host's name or address, and a port. Unless it is loopback, every interface listens."""


class CompareCommand(_RunSettings):
    """Comparison"""

    column: str = "mean_return_100"
    """The column of logs.csv that holds the score."""
    score: float | None = None
    """Also give the steps and the seconds of training until a run first has this score or more."""
    as_json: Annotated[bool, Field(alias="json")] = False
    """Print a JSON list, with an object for each row of the table."""


class PlotCommand(_RunSettings):
    """Plot"""

    column: Annotated[
        tuple[str, ...], BeforeValidator(_as_columns), Field(min_length=1, max_length=36)
    ] = Field(default="mean_episode_return", validate_default=True)
    """Columns of logs.csv, as A,B. diagnostics stands for six that show how a run learns."""
    x: Literal["steps", "time"] = "steps"
    """The horizontal axis."""
    points: Annotated[Count, Field(le=10**6)] = 100
    """The most points on a curve. Each is the mean of its rows, so fewer are smoother."""
    output: PathText = "curves.png"
    """The .png, .svg or .pdf file to write."""
