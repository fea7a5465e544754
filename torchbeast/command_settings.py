"""The flags of the commands that work on a run directory."""

from typing import Annotated

from pydantic import Field

from torchbeast.config import AccessSettings, Count, JsonObject, Natural, Servers


class EvalCommand(AccessSettings):
    """Evaluation"""

    episodes: Count = 100
    """Episodes to play, rounded up so that every env plays equally many."""
    greedy: bool = False
    """Take the most likely action in place of a sampled one."""
    max_episode_steps: Count = 30_000
    """Steps after which an episode is cut, and counted with its return so far."""
    as_json: Annotated[bool, Field(alias="json")] = False
    """Print one JSON object."""
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    """Seeds the envs and the actions."""
    env: str | None = None
    """Another env with the same spaces, as polybeast takes it."""
    env_kwargs: JsonObject = Field(default={})
    """A JSON object of arguments for the env's constructor."""
    env_options: JsonObject = Field(default={})
    """A JSON object that every reset gets as `options`."""
    agent: str | None = None
    """Where the run's custom agent is now, as module:Class."""
    num_actors: Annotated[Count, Field(le=2**20)] | None = None
    """Envs that play. By default, up to 32."""
    num_servers: Annotated[Natural, Field(le=1024)] | None = None
    """Server processes; 0 steps envs in this one."""
    env_servers: Servers = ()
    """Running servers to use. By default, those of the run, unless --env is given."""
    disable_cuda: bool = False
    """Use the CPU even if there is a GPU."""
