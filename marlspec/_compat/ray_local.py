"""Starting a Ray that stays on this machine, which takes more than its documented switches."""

from __future__ import annotations

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first


def _restore(before: dict[str, str], names: list[str]) -> None:
    for name in names:
        os.environ.pop(name, None)
    os.environ.update({name: before[name] for name in names if name in before})


@contextmanager
def local_ray(ray: Any, cpus: int) -> Iterator[None]:
    """A Ray on 127.0.0.1 with no dashboard and no usage statistics, stopped on leaving."""
    constants, before = ray._private.ray_constants, dict(os.environ)
    clustered, own_home = constants.ENABLE_RAY_CLUSTER, str(Path.home())
    with tempfile.TemporaryDirectory() as home:
        # Even with statistics off, Ray asks cloud metadata hosts unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN": before.get("RAY_AUTH_TOKEN", _TOKEN),  # else it is kept under HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
            constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        os.environ.update(settings)
        constants.ENABLE_RAY_CLUSTER = False  # the same setting, which this process read at import
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=2**28,
                runtime_env={"env_vars": {"HOME": own_home}},
                _node_ip_address="127.0.0.1",
            )
            _restore(before, ["HOME", "USERPROFILE"])
            yield
        finally:
            ray.shutdown()
            _restore(before, [*settings, "RAY_AUTH_MODE"])
            constants.ENABLE_RAY_CLUSTER = clustered
