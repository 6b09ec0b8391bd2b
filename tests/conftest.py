import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from marlspec.harness import scheduler

scheduler.RAISES_OWN_FAILURES = True
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    report_multiple_bugs=False,
    phases=[Phase.generate],  # shrinking a failure that builds envs takes minutes
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
