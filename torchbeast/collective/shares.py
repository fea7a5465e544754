"""Divides things among ranks."""


def share_of(total: int, rank: int, size: int) -> range:
    """One of `size` runs that cover `range(total)`. The remainder goes to the lowest ranks."""
    each, remainder = divmod(total, size)
    start = rank * each + min(rank, remainder)
    return range(start, start + each + (rank < remainder))
