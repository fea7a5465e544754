"""--init_from: a new run starts from the weights of another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchbeast.errors import UsageError

# It measures the rewards of the other task.
_NEVER_COPIED = "normalizers.returns."
_MOST_NAMED = 20


def copy_fitting_weights(agent: nn.Module, saved: Mapping[str, Any], path: Path) -> str:
    """Copies each layer that has the same name and shapes. Returns words for the log."""
    ours, theirs = agent.state_dict(), saved["model_state_dict"]

    def fits(name: str) -> bool:
        shapes = (getattr(state.get(name), "shape", None) for state in (ours, theirs))
        return name in theirs and len(set(shapes)) == 1 and not name.startswith(_NEVER_COPIED)

    def layer_of(name: str) -> str:
        return name.rpartition(".")[0] or name

    # A bias is of no use without its weight.
    new = dict.fromkeys(layer_of(name) for name in ours if not fits(name))
    copied = {name: theirs[name] for name in ours if layer_of(name) not in new}
    if not any(name in copied for name, _ in agent.named_parameters()):
        raise UsageError(
            f"--init_from: no layer of {path} fits this agent. Use that run's --network, --agent "
            "and --agent_kwargs."
        )
    agent.load_state_dict(copied, strict=False)
    unused = dict.fromkeys(
        layer_of(name) for name, it in theirs.items() if name not in ours and isinstance(it, Tensor)
    )
    words = f"Starting from the weights of {path}, at its step {saved['counters']['steps']}."
    for title, names in (("New layers", list(new)), ("Its layers that are left out", list(unused))):
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            words += f" {title}: {', '.join(names[:_MOST_NAMED])}{more}."
    return words
