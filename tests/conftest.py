import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("ci", settings.get_profile("quick"), max_examples=40)
settings.register_profile("long", settings.get_profile("quick"), max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(config, items):
    """Without a GPU, test_simulated_cuda.py runs these."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
        # It is the longest test, so with several processes it must not start last.
        items.sort(key=lambda item: item.path.name != "test_simulated_cuda.py")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend a second on the imports and the test items
