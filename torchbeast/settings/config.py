"""The settings of a run. Flags are generated from these fields and have the same names."""

import decimal
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_origin

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.settings import saved_values

OLD_SAVEDIR = "~/palaas/torchbeast"

# What `Learner.set` takes.
SETTABLE = (
    *("learning_rate", "lr_schedule", "warmup_steps", "epochs", "minibatches", "clip_ratio"),
    *("entropy_cost", "barrier_cost", "baseline_cost", "discounting", "trace_lambda"),
    *("reward_scale", "reward_clipping", "grad_norm_clipping", "max_policy_lag"),
)
# What --agent takes besides module:Class. Each has a preset of its name.
STOCK_AGENTS = {"sac": "torchbeast.agents.sac:SAC", "r2d2": "torchbeast.agents.r2d2:R2D2"}
_POWERS = {"k": 3, "m": 6, "g": 9, "b": 9}
_NEEDS_OBJECT = """it must be a JSON object, such as '{"size": 7}'"""


def _as_arguments(value: Any) -> Any:
    """Reads a flag's text, or copies a dict that a resumed run will be able to read back."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_NEEDS_OBJECT} ({error})") from None
    if not isinstance(parsed := saved_values.from_saved(parsed), dict):
        raise ValueError(_NEEDS_OBJECT)
    return parsed


def _as_options(value: Any) -> Any:
    """These cross the wire as JSON."""
    saved_values.check_is_json(parsed := _as_arguments(value))
    return parsed


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _as_info_key(key: str) -> str:
    if not key or key.startswith("_"):
        raise ValueError("a key must not be empty or begin with _")
    return key


def _as_policies(value: Any) -> Any:
    """Only the env's players show whether it is right, and the error then lists them."""
    if not isinstance(value, str):
        return json.dumps(value, default=list)
    return word if (word := value.strip().lower()) in ("auto", "separate") else value


def _as_agent(name: str) -> str:
    """A stock agent goes by its short name, however it was given."""
    is_named = (
        it for it, home in STOCK_AGENTS.items() if name.strip().lower() in (it, home.lower())
    )
    return next(is_named, name)


def _as_paths(value: Any) -> Any:
    return split_commas(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _as_count(value: Any) -> Any:
    """Lets a flag say 5e6, 1.5M, 500k or 1,000,000."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError("that may be thousands or a decimal point, so write it in digits alone")
    if re.fullmatch(r"\d{1,3}([,.' ])\d{3}(\1\d{3})*", text):
        return re.sub(r"\D", "", text)
    if match := re.fullmatch(r"(\d+\.?\d*) ?(?:e\+?(\d\d?)|([kmgb]))", text):
        return decimal.Decimal(match[1]).scaleb(int(match[2] or _POWERS[match[3]]))
    return value


def _as_seconds(value: Any) -> Any:
    text = value.strip().lower() if isinstance(value, str) else ""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if ":" in text:
        raise ValueError("write all of H:MM:SS, or a number with s, m, h or d")
    return value


_AS_SAVED = pydantic.PlainSerializer(saved_values.to_saved, Any, when_used="json")
Arguments = Annotated[dict[str, Any], BeforeValidator(_as_arguments), _AS_SAVED]
Options = Annotated[dict[str, Any], BeforeValidator(_as_options), _AS_SAVED]
Count = Annotated[int, BeforeValidator(_as_count), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_as_count), Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]
Duration = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
InfoKey = Annotated[str, AfterValidator(_as_info_key)]
PathText = Annotated[str, BeforeValidator(str), Field(min_length=1)]
Servers = Annotated[tuple[PathText, ...], BeforeValidator(split_commas)]


class Settings(BaseModel):
    """Frozen, validated, and aware of which fields were given (`model_fields_set`)."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _choose_in_any_case(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        is_choice = get_origin(cls.model_fields[info.field_name or ""].annotation) is Literal
        return value.lower() if is_choice and isinstance(value, str) else value

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                hint = did_you_mean(name, type(self).model_fields)
                hint += " If a later torchbeast saved it, upgrade."
                raise UsageError(f"There is no setting {name}.{hint}") from None
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            raise UsageError(f"--{name} cannot be {settings[name]!r:.200}: {reason}.") from None


class EnvSettings(Settings):
    """Env"""

    env: str = "PongNoFrameskip-v4"
    """A Gymnasium id, module:id, or module:callable that returns an env. Commas part tasks."""
    env_kwargs: Arguments = {}
    """A JSON object of arguments for the env's constructor."""
    vector_env: Literal["auto", "off", "tensor"] = "auto"
    """auto takes an id's native vector env. tensor steps torch envs in a learner, not a server."""


class ActingSettings(Settings):
    """Acting"""

    env_options: Options = {}
    """A JSON object that every reset gets as `options`, until the learner's loop sets another."""
    num_actors: Annotated[Count, Field(le=2**20)] = 64
    """Envs, over all servers. By default it follows --batch_size."""
    num_servers: Annotated[Natural, Field(le=1024)] | None = None
    """Server processes of each learner; 0 steps envs in its own. By default one a core, to 16."""
    env_servers: Servers = ()
    """Servers to use in place of local ones: HOST:PORTS, @FILE, dns:NAME:PORTS or ray:N."""
    groups_per_server: Annotated[Count, Field(le=1024)] = 2
    """Groups of envs on each server, each with a process. Raise it for envs that mostly wait."""
    transport: Literal["auto", "grpc"] = "auto"
    """grpc forbids shared memory."""
    info_keys: Annotated[tuple[InfoKey, ...], BeforeValidator(split_commas)] = ()
    """Keys of the env's info to put in rollouts and the log: success,action_mask."""
    episodic_life: bool = False
    """End an episode for the agent when info["lives"] falls. The log still shows whole games."""
    connect_timeout: Seconds = 60.0
    """Seconds to wait with none of --env_servers up, at the start or later."""
    start_timeout: Seconds = 600.0
    """Seconds that the envs may take to be built, or to reset."""
    step_timeout: Seconds = 60.0
    """Seconds that a group of envs may take to answer."""
    max_learner_queue_size: Count | None = None
    """Finished columns at which acting waits for the learner. By default, --batch_size."""
    max_policy_lag: Natural | None = None
    """Drop, and count, columns that are more rollouts old than this."""


class AccessSettings(Settings):
    """Between a learner and --env_servers"""

    token_file: PathText | None = None
    """A file with the secret word that a server asks of its learners."""
    tls_cert: PathText | None = None
    """This side's PEM certificate. On a server, it turns TLS on."""
    tls_key: PathText | None = None
    """The PEM key of --tls_cert."""
    tls_ca: PathText | None = None
    """The PEM authority that must have signed the other side's certificate."""
    keepalive: Annotated[Seconds, Field(ge=0.1)] = 10.0
    """Seconds between pings on a quiet connection."""


class AgentSettings(Settings):
    """Agent"""

    agent: Annotated[str, AfterValidator(_as_agent)] | None = None
    """sac, r2d2 or your own module:Class. With several policies, also POLICY=AGENT,..."""
    agent_kwargs: Arguments = {}
    """A JSON object of arguments for the agent's constructor."""
    network: Literal["auto", "normed", "normed_cnn", "mlp", "conv", "nature", "resnet"] = "auto"
    """The stock agent's network. auto chooses from the observation space."""
    channels: Literal["auto", "first", "last", "legacy"] = "auto"
    """Where an image of three axes has its channels. legacy is the rule of torchbeast 1.0."""
    core: Literal["none", "lstm", "gru", "transformer"] = "none"
    """The memory of the stock agent, and of r2d2."""
    use_lstm: bool = False
    """The same as --core lstm."""
    critic_keys: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()
    """Keys of a Dict observation that only the value sees. state is a PettingZoo env's state()."""


class PlayerSettings(Settings):
    """Players, of a PettingZoo env"""

    policies: Annotated[str, BeforeValidator(_as_policies)] = "auto"
    """auto shares one among players with equal spaces. Or separate, or {"red": ["red_0"], ...}."""
    self_play: bool = False
    """Play half of the games against snapshots of the run, most often those that it loses to."""
    snapshot_interval: Count | None = None
    """Steps between snapshots. By default, a fiftieth of --total_steps."""
    max_snapshots: Annotated[Count, Field(le=1024)] = 16
    """The most that are kept. They are thinned out evenly over the run."""
    opponents: Annotated[tuple[PathText, ...], BeforeValidator(_as_paths)] = ()
    """Other runs, checkpoints or random to play against. Without --self_play, in every game."""


class LearningSettings(Settings):
    """Learning"""

    total_steps: Count = 1_000_000
    """Agent steps to train on, such as 500000, 5e5 or 500k."""
    batch_size: Count = 32
    """Columns in a rollout. A column is --unroll_length steps of one env."""
    unroll_length: Count = 32
    """Steps in a column."""
    loss: Literal["impala", "appo", "ppo"] = "impala"
    """The stock loss. appo stays near the policy that acted, and ppo near that before an update."""
    epochs: Count = 1
    """Passes that an update makes over its rollout."""
    minibatches: Count = 1
    """Optimiser steps in each pass, each on a part of the columns."""
    clip_ratio: Annotated[float, Field(gt=0)] = 0.2
    """How far from 1 appo and ppo let the probability ratio go."""
    trace_lambda: Fraction = 1.0
    """V-trace's lambda. Below 1, targets have less variance and more bias."""
    discounting: Fraction = 0.99
    """The discount factor."""
    entropy_cost: NonNegative = 0.01
    """The weight of the entropy bonus."""
    barrier_cost: NonNegative = 0.0
    """The weight, at step 0, of ppo's log barrier, which keeps every choice possible."""
    baseline_cost: NonNegative = 0.5
    """The weight of the value loss."""
    reward_clipping: Literal["abs_one", "none"] = "none"
    """abs_one clamps the rewards in the loss to [-1, 1]. Logged returns are never clipped."""
    reward_scale: Annotated[float, Field(gt=0)] = 1.0
    """Multiplies the rewards in the loss, after clipping. Values near 1 are learned best."""
    normalize_returns: bool = False
    """Divide the rewards in the loss by the running size of the discounted return."""
    normalize_observations: bool = False
    """Standardise floating-point observations, and integers too for the normed networks."""
    optimizer: Literal["adam", "rmsprop", "tf_rmsprop", "muon"] = "adam"
    """The optimiser. tf_rmsprop is TensorFlow's, and muon leaves all but matrices to Adam."""
    learning_rate: NonNegative = 0.001
    """The learning rate, before its schedule."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls to zero over --total_steps."""
    warmup_steps: Natural = 0
    """Agent steps over which the learning rate also rises linearly from zero."""
    alpha: Fraction = 0.99
    """RMSprop's smoothing constant."""
    momentum: NonNegative = 0.0
    """RMSprop's momentum."""
    epsilon: Annotated[float, Field(gt=0)] = 1e-5
    """The optimiser's epsilon."""
    grad_norm_clipping: Annotated[float, Field(gt=0)] = 40.0
    """The largest global norm of a gradient."""


class EvaluationSettings(Settings):
    """Evaluation while training"""

    eval_interval: Natural | None = None
    """Steps between evaluations, on envs of their own, with one at the end. 0 turns them off."""
    eval_episodes: Count = 32
    """Episodes in each, rounded up so that every env plays equally many."""
    eval_num_actors: Annotated[Count, Field(le=2**20)] | None = None
    """Envs that play them. By default, up to 32."""
    eval_env_options: Options = {}
    """A JSON object that their resets get as `options`. They never get those of training."""
    eval_greedy: bool = False
    """Take the most likely action in place of a sampled one."""
    eval_max_episode_steps: Count = 30_000
    """Steps after which an episode is cut, and counted with its return so far."""


class LearnerSettings(Settings):
    """Several learners (--num_actors, --batch_size and --total_steps are totals over them)"""

    num_learners: Annotated[Count, Field(le=1024)] | None = None
    """Learner processes on this host. By default one, or as many as torchrun started."""
    backend: Annotated[str, AfterValidator(str.lower)] = "auto"
    """A backend of torch.distributed. auto is nccl on CUDA and gloo on the CPU."""
    rendezvous: str | None = None
    """tcp://HOST:PORT or file://PATH, where ranks meet that torchrun did not start."""
    rank_table: PathText | None = None
    """A JSON file that gives each rank its host, device and env servers."""
    sync_every: Count = 1
    """Above 1, each learner takes this many updates alone, and then all average their weights."""
    shard: bool = False
    """Divide the optimiser's state among the learners of a host."""
    sync_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the bytes of a sync."""
    bucket_megabytes: Annotated[float, Field(ge=0.001, le=2**20)] = 25.0
    """The most that one allreduce of gradients carries, in MiB."""
    collective_timeout: Seconds = 900.0
    """Seconds that a learner waits for the others, at start-up and in each collective."""
    peer_timeout: Annotated[Seconds, Field(ge=1)] = 20.0
    """Seconds after which a learner of another host counts as lost, if it has no heartbeat."""
    check_collectives: bool = False
    """Check before each collective that all ranks are making the same call. Slow."""


class RunSettings(Settings):
    """Run"""

    preset: Literal[
        "auto",
        "recipe",
        "default",
        "classic",
        "continuous",
        "minatar",
        "atari",
        "impala",
        "torchbeast",
        "sac",
        "r2d2",
    ] = "auto"
    """Fills in the settings that are not given. auto is recipe, but for Atari, sac and r2d2."""
    config: PathText | None = None
    """A TOML file of settings. Flags win over it."""
    savedir: PathText = "~/logs/torchbeast"
    """The folder of run directories."""
    xpid: PathText | None = None
    """The run's name; a run of that name with a checkpoint is resumed. By default, the time."""
    seed: Annotated[Natural, Field(lt=2**63)] | None = None
    """Seeds the envs and the agent. By default a random one, which is recorded."""
    deterministic: bool = False
    """Make the weights depend only on the settings. Training is then slower."""
    init_from: PathText | None = None
    """Start a new run from the weights of this run directory, xpid or checkpoint."""
    time_limit: Duration | None = None
    """Seconds, H:MM:SS or such as 90m. After it the run saves, and exits with status 75."""
    checkpoint_interval: NonNegative = 600.0
    """Seconds between checkpoints."""
    keep_checkpoints: Natural = 3
    """How many of the last checkpoints to keep in checkpoints/, beside model.tar and best.tar."""
    disable_tensorboard: bool = False
    """Write no TensorBoard events."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project. An empty name turns that off."""
    disable_checkpoint: bool = False
    """Write no checkpoint."""


class ComputeSettings(Settings):
    """Compute"""

    disable_cuda: bool = False
    """Use the CPU even if there is a GPU."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 runs all but the heads of the network in it. Weights stay float32."""
    fast: Literal["auto", "off"] = "auto"
    """off runs plain eager torch only: no kernel of ours, no replay and no CUDA graph."""
    compile: bool = False
    """Run the agent's forward through torch.compile, in acting and in learning."""
    acting_device: str | None = None
    """A device for acting alone, such as cuda:1 or cpu. By default, the learner's."""
    cuda_graphs: Literal["auto", "on", "off"] = "auto"
    """Replay acting and updates as CUDA graphs. auto does so where no code of yours is skipped."""
    torch_threads: Annotated[Count, Field(le=1024)] | None = None
    """Threads for each torch operation. By default, half the cores that no server uses."""


class OldSettings(Settings):
    """From the 2019 TorchBeast"""

    mode: Literal["train", "test", "test_render"] = "train"
    """test plays 10 greedy episodes from the checkpoint of --xpid, and test_render shows them."""
    pipes_basename: str | None = None
    """unix:PATH, for servers on unix:PATH.0, unix:PATH.1 and so on."""
    num_actions: Annotated[Count, Field(le=2**24)] | None = None
    """Use only the env's first actions. For an env that does not say how many it has, 6."""
    write_profiler_trace: bool = False
    """Write a trace of the first rollouts to the current folder."""
    status_line: Literal["short", "polybeast", "monobeast"] = "short"
    """The form of the line that is logged every five seconds."""
    num_learner_threads: Count = 2
    """Has no effect."""
    num_inference_threads: Count = 2
    """Has no effect."""
    num_buffers: Count | None = None
    """Has no effect."""


class Config(
    OldSettings,
    ComputeSettings,
    RunSettings,
    LearnerSettings,
    EvaluationSettings,
    LearningSettings,
    PlayerSettings,
    AgentSettings,
    AccessSettings,
    ActingSettings,
    EnvSettings,
):
    """The settings of a run. Those not given come from the resumed run, or else the preset."""

    _players: tuple[str, ...] = pydantic.PrivateAttr(())

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(**settings)
        self._join_core_and_use_lstm(settings)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        (copy := super().model_copy(update=update, deep=deep))._join_core_and_use_lstm(update or {})
        return copy

    def _join_core_and_use_lstm(self, given: Mapping[str, Any]) -> None:
        """Either sets the other, so that both lie on top of a saved run's."""
        if not given.keys() & {"core", "use_lstm"}:
            return
        fields = vars(self)
        if "core" not in given or (self.use_lstm and self.core == "none" and "use_lstm" in given):
            fields["core"] = "lstm" if self.use_lstm else "none"
        elif "use_lstm" not in given:
            fields["use_lstm"] = self.core == "lstm"
        elif self.use_lstm != (self.core == "lstm"):
            raise UsageError(f"--use_lstm contradicts --core {self.core}. Give only --core.")
        self.model_fields_set.update(("core", "use_lstm"))

    @property
    def players(self) -> tuple[str, ...]:
        """For an agent: the names of all of the env's players, which `step.player` counts."""
        return self._players

    def with_players(self, players: Sequence[str]) -> Self:
        (copy := self.model_copy())._players = tuple(players)
        return copy


class ServerConfig(AccessSettings, EnvSettings):
    """Server"""

    address: str | None = None
    """HOST:PORT or unix:PATH to listen on. Port 0 takes a free one."""
    pipes_basename: str = "unix:/tmp/polybeast"
    """Without --address, it listens on this with .0, .1 and so on."""
    num_servers: Annotated[Count, Field(le=1024)] | None = None
    """Servers, each on the next port. By default 1 with --address, or else 4."""
    insecure: bool = False
    """Listen beyond loopback, and admit learners with neither a token nor a certificate."""
