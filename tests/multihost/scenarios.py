"""One host of a multi-host job. It runs every scenario and pickles what each gave.

There are always 12 devices, so that 1, 2, 3 and 4 hosts can be compared. Two hosts run under
JAX's transfer guard.
"""

import importlib
import itertools
import json
import pickle
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh

import jaxdata as jd
from jaxdata import features as F
from jaxdata.device import hosts
from jaxdata.loader import supply
from jaxdata.loader.autotuner import Autotuner
from jaxdata.runtime.jax_compat import set_mesh

BATCH = 24
SCENARIOS = {}
SHUFFLES = {"global": jd.GlobalShuffle(), "shard": jd.ShardShuffle(200, 12)}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def columns(size=100):
    return {"id": np.arange(size), "x": np.arange(size * 12, dtype=np.float32).reshape(size, 12)}


def records(folder, pattern="*"):
    return jd.tfrecord(
        folder / "records" / pattern, {"id": F.Fixed((), "int32"), "x": F.Fixed((12,), "float32")}
    )


def jitter(example, rng):
    return example | {"x": example["x"] + rng.random(dtype=np.float32)}


def blend(batch, key):
    return batch | {"x": jnp.roll(batch["x"], 1, axis=0) + jax.random.uniform(key, (BATCH, 12))}


def pieces(tree):
    """What this host holds of each array: its shape, and (place, values) for each shard."""

    def held(leaf):
        shards = [(shard.index, np.asarray(shard.data)) for shard in leaf.addressable_shards]
        return SimpleNamespace(shape=leaf.shape, dtype=leaf.dtype, shards=shards)

    return jax.tree.map(held, tree)


def shardings():
    devices = np.array(jax.devices())
    grid = Mesh(devices.reshape(6, 2), ("data", "model"))
    crossing = Mesh(devices.reshape(4, 3).T, ("data", "model"))
    permuted = Mesh(devices[np.random.default_rng(0).permutation(12)], ("data",))
    explicit = Mesh(devices.reshape(6, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    return {
        "data parallel": None,
        "model axis across hosts": NamedSharding(crossing, P("data")),
        "sequence": NamedSharding(crossing, P("data", "model")),
        "replicated": NamedSharding(grid, P()),
        "permuted": NamedSharding(permuted, P("data")),
        "by column": {"x": NamedSharding(grid, P("data", "model")), "id": P(("data", "model"))},
        "explicit": NamedSharding(explicit, P("data", "model")),
        "some hosts": NamedSharding(Mesh(devices[:6], ("data",)), P("data")),
    }


def message_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return None


@scenario
def meshes(folder):
    dataset = jd.from_arrays(columns()).random_map(jitter)
    settings = {"shuffle": True, "remainder": "pad"}
    return {
        f"{name}, {transform and 'transform'}": pieces(
            list(jd.Loader(dataset, BATCH, sharding=sharding, transform=transform, **settings))
        )
        for name, sharding in shardings().items()
        for transform in (None, blend)
    }


@scenario
def sources(folder):
    datasets = {
        "arrays": jd.from_arrays(columns()),
        "records": records(folder),
        "one": records(folder, "[01]"),
    }
    return {
        f"{name}, {kind}": pieces(
            list(
                jd.Loader(
                    data.random_map(jitter), BATCH, shuffle=shuffle, epochs=2, transform=blend
                )
            )
        )
        for name, data in datasets.items()
        for kind, shuffle in SHUFFLES.items()
    }


@scenario
def resident_and_scan(folder):
    def make(resident):
        return jd.Loader(columns(), BATCH, shuffle=True, transform=blend, resident=resident)

    scans = [make(resident).scan(lambda n, b: (n + 1, b["x"]), 0) for resident in (False, True)]
    return pieces({"loop": list(make(True)), "scans": scans})


def mixed():
    def corpus(first):
        documents = jd.from_arrays({"tokens": [[first + i] * (1 + i % 7) for i in range(200)]})
        return jd.pack(documents.filter(lambda example: len(example["tokens"]) != 3), 12)

    return jd.mix([corpus(1), corpus(1000)], [0.7, 0.3], length=120)


def resumable(folder):
    datasets = {"records": records(folder)[:100].random_map(jitter), "mix": mixed()}
    return {
        f"{name}, {kind}": lambda data=data, shuffle=shuffle: jd.Loader(
            data, BATCH, shuffle=shuffle, epochs=2
        )
        for name, data in datasets.items()
        for kind, shuffle in SHUFFLES.items()
    }


@scenario
def unbroken(folder):
    """Also saves the state of every step, for the next job, which has another host count."""
    result, states = {}, {}
    for name, make in resumable(folder).items():
        loader = make()
        result[name], states[name] = [], [loader.get_state()]
        for batch in loader:
            result[name].append(pieces(batch))
            states[name].append(loader.get_state())
    (folder / f"states-{jax.process_count()}-{jax.process_index()}").write_text(json.dumps(states))
    return result


@scenario
def resumed(folder):
    saved = json.loads((folder / f"states-{max(jax.process_count() - 1, 1)}-0").read_text())
    result = {}
    for name, make in resumable(folder).items():
        result[name] = []
        for state in saved[name]:
            once, twice = make(), make()
            once.set_state(state)
            head = list(itertools.islice(once, 1))
            twice.set_state(once.get_state())
            result[name].append(pieces(head + list(twice)))
    return result


@scenario
def shapes(folder):
    """Each loader of the files beside this one, unbroken and from another host count's states."""
    modules = [importlib.import_module(p.stem) for p in Path(__file__).parent.glob("loaders_*.py")]
    with set_mesh(Mesh(jax.devices()[::3], ("data",))):
        loaders = {name: make(folder) for each in modules for name, make in each.LOADERS.items()}
    earlier, result = folder / f"shapes-{max(jax.process_count() - 1, 1)}-0", {}
    states = {name: [loader.get_state()] for name, loader in loaders.items()}
    for name, loader in sorted(loaders.items()):
        result[name] = {"unbroken": [], "resumed": []}
        for batch in loader:
            result[name]["unbroken"].append(pieces(batch))
            states[name].append(loader.get_state())
    (folder / f"shapes-{jax.process_count()}-{jax.process_index()}").write_text(json.dumps(states))
    for name, saved in sorted(json.loads(earlier.read_text()).items()):
        for state in saved[-2::-1]:
            loaders[name].set_state(state)
            result[name]["resumed"].insert(0, pieces(next(iter(loaders[name]))))
    return result


@scenario
def whole_batches(folder):
    uneven = {"nodes": np.zeros(24), "edges": np.zeros(36)}
    return [
        message_of(lambda: jd.Loader(columns(), BATCH, shuffle=True, collate=len)),
        message_of(lambda: list(jd.prefetch([uneven], steps=1))),
    ]


@scenario
def asked(folder):
    class Counting(jd.Dataset):
        def __len__(self):
            return 4 * BATCH

        def get_batch(self, indices):
            seen.extend(indices.tolist())
            return {name: column[indices] for name, column in columns(len(self)).items()}

    result = {}
    for name, sharding in shardings().items():
        seen = []
        batches = list(jd.Loader(Counting(), BATCH, sharding=sharding))
        held = {
            int(row) // 12
            for b in batches
            for s in b["x"].addressable_shards
            for row in np.asarray(s.data)[:, 0]
        }
        result[name] = (sorted(seen), sorted(held))
    return result


@scenario
def evaluation(folder):
    result = {}
    for size, name, on_disk in itertools.product(
        (2, 53), ("data parallel", "sequence", "permuted"), (0, 1)
    ):
        data = columns(size) | {"name": [f"row {i}" for i in range(size)]}
        path = folder / f"out-{jax.process_count()}-{size}-{name}" if on_disk else None
        writer = jd.ArrayWriter(path)
        for batch in jd.Loader(data, BATCH, remainder="pad", sharding=shardings()[name]):
            writer.write({"x": batch["x"], "name": batch["name"]}, batch["row_mask"])
        result[size, name, on_disk] = (writer.next_step, jax.tree.map(np.array, writer.result()))
    return result


@scenario
def disagreements(folder):
    last = jax.process_index() == jax.process_count() - 1

    def moved():
        loader = jd.Loader(columns(), BATCH, shuffle=True)
        loader.seek(int(last))
        return loader

    loaders = {
        "data": jd.Loader(records(folder, "[012]" if last else "[12]"), BATCH, shuffle=True),
        "seed": jd.Loader(columns(), BATCH, shuffle=True, seed=int(last)),
        "step": moved(),
    }
    return {name: message_of(loader.__iter__) for name, loader in loaders.items()}


@scenario
def lanes(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for parallelism in (12, 2):
            jd.Loader(columns(), BATCH, shuffle=jd.ShardShuffle(parallelism=parallelism))
    return [str(warning.message) for warning in caught]


@scenario
def prefetched(folder):
    result = {}
    for name in ("data parallel", "replicated"):
        index, count = jd.host_shard(shardings()[name])
        own = [batch.reshape(count, -1)[index] for batch in np.arange(3 * BATCH).reshape(3, -1)]
        result[name] = pieces(list(jd.prefetch(own, shardings()[name])))
    return result


@scenario
def ran_dry(folder):
    first = jax.process_index() == 0
    supplies = {
        "At step 2 processes [0] ran dry": [np.ones(12)] * (3 - first),
        "At step 0 processes [0] ran dry": [np.ones(12)] * (not first),
        "At step 150 processes [0] ran dry": [np.ones(12)] * (200 - 50 * first),
        "At step 70 the hosts' batch sizes differ": [np.ones(12)] * 70 + [np.ones(12 << first)] * 9,
    }
    return {due: message_of(partial(list, jd.prefetch(own))) for due, own in supplies.items()}


@scenario
def talk(folder):
    """How often hosts that read ahead speak, and the last step that waits for an answer at once."""
    spoke, blocked, step = [], [], 0

    def start_exchange(*arguments):
        spoke.append(started := step)
        wait = hosts.start_exchange(*arguments)
        return lambda: blocked.append(step * (step == started)) or wait()

    def learn(tuner, chunk):
        """On a busy machine it would keep few batches ahead."""
        tuner.count, tuner.ahead = 8, 32

    with (
        mock.patch.object(supply, "start_exchange", start_exchange),
        mock.patch.object(Autotuner, "learn", learn),
    ):
        batches = jd.prefetch(np.ones(12) for _ in range(100))
        for _ in batches:
            step += 1
            pipeline = batches._pipeline
            while pipeline._chunks or pipeline._has_room():
                time.sleep(0.001)
    return step, len(spoke), max(blocked, default=None)


@scenario
def messages(folder):
    """Among hosts with unequal numbers of devices. All of these must take part."""
    devices, used, put = jax.devices()[:11], set(), hosts.Target.put

    def noting_put(target, rows):
        used.update(target.spec.sharding.device_set)
        return put(target, rows)

    with mock.patch.object(hosts.Target, "put", noting_put):
        heard = hosts.exchange(np.arange(7, dtype=np.int16) + jax.process_index(), devices)
    return {host: message.tolist() for host, message in heard.items()}, used == set(devices)


@scenario
@jax.transfer_guard("allow")  # Orbax makes implicit transfers of its own.
def orbax(folder):
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

    saved, restored = (jd.Loader(columns(), BATCH, shuffle=True) for _ in range(2))
    saved.seek(3)
    with ocp.CheckpointManager(folder / f"checkpoints-{jax.process_count()}") as manager:
        manager.save(3, args=ocp.args.JsonSave(saved.get_state()))
        manager.wait_until_finished()
        restored.set_state(manager.restore(3, args=ocp.args.JsonRestore()))
    # Each job loads what the one before it saved, on another number of hosts.
    count, iterator = jax.process_count(), iter(jd.as_grain(restored))
    next(iterator)
    v1.save_checkpointables(folder / f"v1-{count}", {"data": iterator})
    v1.load_checkpointables(folder / f"v1-{max(count - 1, 1)}", {"data": saved})
    return restored.step, saved.step


@scenario
def shared_cache(folder):
    calls = []
    counted = records(folder).map(lambda row: calls.append(1) or row)
    cached = counted.cache(folder / f"caches-{jax.process_count()}")
    return len(calls), cached.to_numpy()["id"].tolist()


if __name__ == "__main__":
    address, count, index, folder = (
        sys.argv[1],
        int(sys.argv[2]),
        int(sys.argv[3]),
        Path(sys.argv[4]),
    )
    jax.config.update("jax_num_cpu_devices", 12 // count)
    jax.config.update("jax_transfer_guard", "disallow" if count == 2 else "allow")
    if count > 1:
        jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
    results = {name: function(folder) for name, function in SCENARIOS.items()}
    (folder / f"results-{count}-{index}").write_bytes(pickle.dumps(results))
