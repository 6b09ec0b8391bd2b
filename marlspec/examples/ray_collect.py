"""Collect on Ray workers. It starts a Ray on 127.0.0.1, or joins the cluster at --address."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from tensordict import TensorDictBase
from torchrl.collectors import Collector

import marlspec as ms
from marlspec._compat.ray_local import local_ray
from marlspec._extras import require
from marlspec.examples import Swarm


class Worker(Collector):
    """Ray tests an actor's truth as it reports an error, and an endless collector has no length."""

    def __bool__(self) -> bool:
        return True


def collect(
    make_env: Callable[[], ms.Env] = Swarm,
    policy: Any = None,
    *,
    workers: int = 2,
    steps: int = 20,
    batches: int = 3,
    seed: int = 0,
    address: str | None = None,
) -> Iterator[TensorDictBase]:
    """Collect on Ray workers, with a fixed policy.

    Args:
        make_env: Builds each worker's env.
        policy: A TorchRL policy; by default, random legal actions.
        workers: The number of workers.
        steps: The length of each batch.
        batches: The number of batches.
        seed: The first worker's seed; each of the others gets the next of a chain.
        address: A cluster to join. By default, a Ray is started on 127.0.0.1 unless one is running.

    Yields:
        `[worker, env, steps]` tensordicts.

    Raises:
        SpecError: If a worker's env raises one.
    """
    ray = require("ray", "ray")
    from torchrl.collectors.distributed import RayCollector

    layout = make_env().layout
    frames = workers * layout.batch_size.numel() * steps
    with ExitStack() as stack:
        if address is not None:
            ray.init(address=address)
            stack.callback(ray.shutdown)
        elif not ray.is_initialized():
            stack.enter_context(local_ray(ray, workers))
        try:
            collector = RayCollector(
                [make_env] * workers,
                ms.RandomPolicy(layout) if policy is None else policy,
                collector_class=Worker,
                trust_policy=True,
                frames_per_batch=frames,
                total_frames=batches * frames,
                sync=True,
                remote_configs={"num_cpus": 1},
                weight_sync_schemes={},  # TorchRL's default listens on every network interface
            )
            stack.callback(collector.shutdown)
            collector.set_seed(seed)  # each worker gets the next seed of a chain
            yield from collector
        except ray.exceptions.RayError as error:
            cause: Any = error
            while isinstance(cause, ray.exceptions.RayError):
                cause = getattr(cause, "cause", None)
            raise cause if isinstance(cause, ms.SpecError) else error from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="a running cluster, such as ray://head:10001")
    parser.add_argument("--workers", type=int, default=2)
    for batch in collect(**vars(parser.parse_args())):
        Swarm.layout.validate(batch)
        reward = batch["next", "agents", "reward"].mean()
        print(f"a valid batch of {list(batch.shape)}, mean reward {reward:.3f}")


if __name__ == "__main__":
    main()
