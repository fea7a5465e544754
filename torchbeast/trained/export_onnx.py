"""Turns a traced policy into an ONNX model."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator

import optree
import torch
from torch import Tensor
from torch.utils import _pytree

from torchbeast.agents.data import Nest
from torchbeast.errors import UsageError
from torchbeast.trained.export_check import Call, Inputs, by_name


def to_onnx(
    exported: torch.export.ExportedProgram, inputs: Inputs, action: Nest, initial_state: Tensor
) -> tuple[bytes, Call]:
    """The file's contents, and a call of them in onnxruntime. `initial_state` is [S]."""
    import onnxruntime

    outputs = {"action": action, "next_state": inputs["state"].clone()}
    try:
        with _quietly():
            program = torch.onnx.export(
                exported,
                input_names=_names_as_traced(inputs),
                output_names=_names_as_traced(outputs),
                verbose=False,
            )
        assert program
        program.rename_axes({str(program.model.graph.inputs[0].shape[0]): "batch"})  # type: ignore[index]
        program.model.metadata_props["initial_state"] = json.dumps(initial_state.tolist())
        # These name the files of this machine, line by line.
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()
        contents = program.model_proto.SerializeToString()
        onnxruntime.set_seed(0)
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    except Exception as error:  # The exporter and the runtime share no class of errors.
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise UsageError(
            f"ONNX cannot hold this policy ({' '.join(str(error).split())[:300]}). Change that "
            "part of the agent, or export to a .pt2 file."
        ) from None

    def call(given: Inputs) -> Nest:
        names = list(by_name(outputs))
        results = session.run(names, {name: it.numpy() for name, it in by_name(given).items()})
        leaves = map(torch.from_numpy, results)
        return optree.tree_structure(tuple(outputs.values())).unflatten(leaves)

    return contents, call


def _names_as_traced(nests: Inputs) -> list[str]:
    """torch flattens a dict in the order that it has, and optree by its sorted keys."""
    names = iter(by_name(nests))
    named = [optree.tree_map(lambda _: next(names), nest) for nest in nests.values()]
    return _pytree.tree_leaves(named)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter tells of torchvision's absence, and of its own deprecations."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
