import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each unloading collects garbage, which would otherwise walk all that the test process has imported."""
    gc.freeze()
    yield
    gc.unfreeze()
