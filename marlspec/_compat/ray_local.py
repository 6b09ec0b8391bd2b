"""Starting a Ray that stays on this machine, which takes more than its documented switches."""

from __future__ import annotations

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
            constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        os.environ.update(settings)
        constants.ENABLE_RAY_CLUSTER = False  # the same setting, which this process read at import
        try:
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=2**28,
                    runtime_env={"env_vars": {"HOME": own_home}},
                    _node_ip_address="127.0.0.1",
                )
            finally:
                for name in settings:
                    del os.environ[name]
                os.environ.update({name: before[name] for name in settings if name in before})
            yield
        finally:
            ray.shutdown()
            constants.ENABLE_RAY_CLUSTER = clustered
