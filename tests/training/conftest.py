import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each `train()` collects garbage, and walking all that is imported takes longer than the training."""
    gc.freeze()
    yield
    gc.unfreeze()
