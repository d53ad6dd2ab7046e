"""A Dask cluster on the loopback address."""

import contextlib
import os
from unittest import mock


@contextlib.contextmanager
def local_client(folder, memory_limit):
    from distributed import Client, LocalCluster

    local = {"host": "tcp://127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS here too, for its workers to inherit
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=memory_limit, local_directory=folder,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"}, **local,
        ) as cluster,
        Client(cluster) as client,
    ):  # fmt: skip
        yield client
