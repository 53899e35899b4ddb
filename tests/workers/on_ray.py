"""Starts a Ray cluster of three nodes, runs every scenario on it, and pickles what each gave.

With the arguments of `run_hosts`, it is one host of a JAX job that uses that cluster.
"""

import itertools
import json
import logging.handlers
import os
import pickle
import queue
import signal
import sys
import traceback
from contextlib import closing
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import ray
from launching import run_hosts
from moto.server import ThreadedMotoServer
from ray.cluster_utils import Cluster

import jaxdata as jd
from jaxdata import features as F
from jaxdata.cli import main
from jaxdata.workers.team import Team

SETTINGS = {"shuffle": jd.StreamShuffle(), "epochs": 2, "sharding": "host"}
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def records(folder):
    rows = jd.tfrecord(folder / "records" / "x-*", {"id": F.Fixed((), "int32")})
    return rows.random_map(lambda row, rng: row | {"noise": rng.random(2000)})


def whereabouts(row):
    node = ray.get_runtime_context().get_node_id()
    hidden = os.environ["CUDA_VISIBLE_DEVICES"] == "" and jax.config.jax_platforms == "cpu"
    return row | {"pid": os.getpid(), "node": node, "hidden": hidden}


def without(batches, *names):
    return [{name: batch[name] for name in batch if name not in names} for batch in batches]


@scenario
def deaths(cluster, folder):
    loader = jd.Loader(records(folder).map(whereabouts), 64, workers=jd.Ray(3), **SETTINGS)
    batches, head = [], cluster.head_node.node_id
    for batch in loader:
        batches.append(batch)
        if loader.step == 5:
            os.kill(batch["pid"][0], signal.SIGKILL)
        if loader.step == 50:
            busy = {*batch["node"]} - {head}
            cluster.remove_node(next(n for n in cluster.worker_nodes if n.node_id in busy))
        if loader.step == 60:
            state = loader.get_state()
    stats = loader.stats
    loader.close()
    resumed = jd.Loader(records(folder), 64, workers=jd.Ray(1), **SETTINGS)
    resumed.set_state(state)
    (folder / "state").write_text(json.dumps(state))
    return {
        "batches": without(batches, "pid", "node", "hidden"),
        "resumed": list(resumed),
        "threads": list(jd.Loader(records(folder), 64, **SETTINGS)),
        "pids": {pid for batch in batches for pid in batch["pid"].tolist()},
        # On a busy machine, the first worker to start may do the first steps alone.
        "nodes": {node for batch in batches[:50] for node in batch["node"]},
        "hidden": all(batch["hidden"].all() for batch in batches),
        "stats": (stats.stage_seconds["map"], stats.bytes_used),
    }


@scenario
def an_error(cluster, folder):
    failing = records(folder).map(lambda row: 1 // (int(row["id"]) - 1700))
    loader = jd.Loader(failing, 100, workers=jd.Ray(1), sharding="host")
    try:
        list(loader)
    except ZeroDivisionError as error:
        return loader.step, error.__notes__
    return None


@scenario
@mock.patch("jaxdata.workers.ray_actors._SECONDS_BEFORE_COMPLAINING", 0.1)
def too_much_asked(cluster, folder):
    handler = logging.handlers.QueueHandler(messages := queue.Queue())
    with (
        mock.patch.object(logging.getLogger("jaxdata"), "handlers", [handler]),
        closing(Team(jd.Ray(2, resources={"none": 1}), print)),
    ):
        return messages.get(timeout=30).getMessage()


@scenario
def two_hosts(cluster, folder):
    os.environ["RAY_ADDRESS"] = cluster.address
    run_hosts(__file__, 2, folder)
    return [pickle.loads((folder / f"host-{number}").read_bytes()) for number in range(2)]


def one_host(address, count, number, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, int(count), int(number), coordinator_bind_address=address)
    settings = SETTINGS | {"sharding": None}
    loader = jd.Loader(records(Path(folder)), 64, workers=jd.Ray(2 - int(number)), **settings)
    loader.set_state(json.loads(Path(folder, "state").read_text()))
    own = [
        [np.asarray(s.data) for s in b["id"].addressable_shards]
        for b in itertools.islice(loader, 9)
    ]
    Path(folder, f"host-{number}").write_bytes(pickle.dumps(np.reshape(own, (9, 32))))


@scenario
def text_to_tokens_in_a_bucket(cluster, folder):
    import fsspec
    from texts import write_texts, write_tokenizer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    (bucket := fsspec.filesystem("s3", **options)).mkdir("data")
    paths, tokenizer = write_texts(folder / "texts", 4), write_tokenizer(folder)
    bucket.pipe({f"data/{path.name}": path.read_bytes() for path in paths})
    shared = ["s3://data/*.zst", "--ray", "2", "--storage-options", json.dumps(options)]
    out = ["--out", "s3://data/tokens", "--out-options", json.dumps(options)]
    statuses = (
        main(["index", *shared]),
        main(["tokenize", *shared, *out, f"--tokenizer={tokenizer}"]),
    )
    rows = jd.load("s3://data/tokens", storage_options=options).to_numpy()
    return (
        statuses,
        bucket.exists("data/_manifest.jdindex"),
        rows,
        jd.tokenize(jd.jsonl(paths), tokenizer).to_numpy(),
    )


@scenario
def in_a_trainer(cluster, folder):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxTrainer

    dataset = records(folder)

    def train():
        batches = itertools.islice(jd.Loader(dataset, 64, workers=jd.Ray(1), shuffle=True), 3)
        np.save(folder / "trained.npy", [batch["id"] for batch in batches])

    scaling, storage = ScalingConfig(num_workers=1), RunConfig(storage_path=str(folder / "runs"))
    JaxTrainer(train, scaling_config=scaling, run_config=storage).fit()
    plain = jd.Loader(dataset, 64, shuffle=True, sharding="host")
    return np.load(folder / "trained.npy").tolist(), [
        plain.indices_at(n).tolist() for n in range(3)
    ]


def run_all(folder):
    for number in range(4):
        ids = jd.from_arrays({"id": np.arange(1000) + 1000 * number})
        jd.write_tfrecord(ids, folder / "records" / f"x-{number}")
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    results = {}
    try:
        for _ in range(2):
            cluster.add_node(**node)
        ray.init(cluster.address)
        for function in SCENARIOS:
            try:
                results[function.__name__] = function(cluster, folder)
            except Exception:
                traceback.print_exc()
    finally:
        (folder / "results").write_bytes(pickle.dumps(results))
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    run_all(Path(sys.argv[1])) if len(sys.argv) == 2 else one_host(*sys.argv[1:])
