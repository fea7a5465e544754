"""n-step returns (Sutton and Barto 2018, chapter 7)."""

import torch
from torch import Tensor


def n_step_returns(
    reward: Tensor, terminated: Tensor, valid: Tensor, discounting: float, length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of up to n rewards, the discount after them, and the row that they lead to.

    The arguments are [length + n - 1, B], and the results [length, B]. A sum stops early at an
    episode's end, or before a step that is not valid. Only a termination makes the discount zero.
    """
    if not reward.shape == terminated.shape == valid.shape:
        raise ValueError(f"reward is {list(reward.shape)}, but the steps are {list(valid.shape)}.")
    total, discount = torch.zeros_like(reward[:length]), torch.ones_like(reward[:length])
    row, goes_on = torch.arange(length, device=reward.device)[:, None], valid[:length]
    for ahead in range(len(reward) - length + 1):
        steps = slice(ahead, ahead + length)
        goes_on = goes_on & valid[steps]
        total = total + (discount * reward[steps]).where(goes_on, 0.0)
        discount = (discount * discounting * ~terminated[steps]).where(goes_on, discount)
        row, goes_on = row + goes_on, goes_on & ~terminated[steps]
    return total, discount, row
