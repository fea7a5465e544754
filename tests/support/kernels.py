"""For the tests that compare a layer's kernel with torch."""

import torch


def derivatives(y, *leaves):
    """The result, its gradients, and the gradients of theirs."""
    first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
    again = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(part.square().sum() for part in again), leaves)


def assert_near(ours, exact):
    ours, exact = (torch.utils._pytree.tree_leaves(nest) for nest in (ours, exact))
    for a, b in zip(ours, exact, strict=True):
        tolerance = 1e-6 + 2e-4 * b.abs().max().item()
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=tolerance)


def count_kernels(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes]
    return sum("KernelCall" in node.name() for node in nodes)
