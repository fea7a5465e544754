import importlib
import logging
import os
from unittest import mock


def load(name):
    """Undoes what the import does to the whole process."""
    root = logging.getLogger()
    with mock.patch.dict(os.environ), mock.patch.object(root, "handlers", []):
        level, module = root.level, importlib.import_module(f"torchbeast.{name}")
        root.setLevel(level)
    return module
