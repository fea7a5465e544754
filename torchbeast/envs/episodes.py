"""What a group keeps track of across steps: each episode's totals, and the lives left."""

import numpy as np

from torchbeast.envs.protocol import Array, Block, ReplyWriter


class Totals:
    def __init__(self, size: int) -> None:
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)

    def add(self, block: Block, writer: ReplyWriter) -> None:
        """Writes the event of the episodes that `block` ends."""
        self._returns += block.reward
        self._lengths += 1
        if (ended := (block.terminated | block.truncated).nonzero()[0]).size:
            writer.add_episodes(ended, self._returns[ended], self._lengths[ended])
        self._returns[block.first] = 0
        self._lengths[block.first] = 0


class Lives:
    def __init__(self, size: int) -> None:
        self._lives = np.zeros(size, np.float32)

    def find_lost(self, block: Block) -> Array:
        """[N]: who lost a life and plays on. The block's last key of `info` must be "lives"."""
        lives, is_known = block.info[-2:]
        goes_on = ~(block.first | block.terminated | block.truncated)
        # Some games show 0 lives for a while before they end.
        is_lost = goes_on & (lives > 0) & (lives < self._lives)
        np.copyto(self._lives, lives, where=is_known | block.first)
        return is_lost
