import shutil
import tempfile
from pathlib import Path

import pytest
from support.hosts import Network


@pytest.fixture
def network():
    # Short, since Ray and munge put sockets in it, and open to the users of their daemons.
    folder = Path(tempfile.mkdtemp(prefix="tb"))
    folder.chmod(0o755)
    with Network(folder) as made:
        yield made
    shutil.rmtree(folder)
