"""Trains on several local processes, is killed, and resumes on another number of them.

Each process is what one host of a TPU pod or a GPU cluster would run: `host` below. The job saves
the model and the loader's state through Orbax, and ends by writing a prediction for every example.
"""

import argparse
import contextlib
import hashlib
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxdata as jd

DEVICES = 4
EXAMPLES = 1003
STEPS = 42
SAVE_EVERY = 10


def make_dataset():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(EXAMPLES, 16)).astype(np.float32)
    names = [f"example-{number}" for number in range(EXAMPLES)]
    return jd.from_arrays({"x": x, "y": x @ np.arange(16, dtype=np.float32), "id": names})


@jax.jit
def train_step(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(
        weights
    )
    return weights - 0.05 * gradient, loss


def host(folder):
    def say(text):
        if jax.process_index() == 0:
            print(text, flush=True)

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    dataset = make_dataset()
    loader = jd.Loader(dataset.select("x", "y"), 48, shuffle=True, epochs=2, sharding=rows)
    weights = jnp.zeros(16, device=jax.NamedSharding(mesh, jax.P()))

    with ocp.CheckpointManager(folder / "checkpoints") as manager:
        if manager.latest_step() is not None:
            wanted = {"model": ocp.args.StandardRestore({"weights": weights})}
            saved = manager.restore(
                None, args=ocp.args.Composite(**wanted, data=ocp.args.JsonRestore())
            )
            weights = saved.model["weights"]
            loader.set_state(saved.data)
            say(f"resumed at step {loader.step}")
        for batch in loader:
            weights, loss = train_step(weights, batch)
            say(f"step {loader.step}: loss {jax.block_until_ready(loss):.4f}")
            if loader.step % SAVE_EVERY == 0:
                model, data = (
                    ocp.args.StandardSave({"weights": weights}),
                    ocp.args.JsonSave(loader.get_state()),
                )
                manager.save(loader.step, args=ocp.args.Composite(model=model, data=data))

    writer = jd.ArrayWriter(folder / "predictions")
    evaluation = jd.Loader(dataset, 48, remainder="pad", sharding=rows)
    evaluation.seek(writer.next_step)
    for batch in evaluation:
        writer.write({"id": batch["id"], "y": batch["x"] @ weights}, batch["row_mask"])
        say(f"predicted batch {evaluation.step}")
    written = writer.result()
    say(f"{len(written['id'])} predictions for {len(set(written['id']))} examples")
    say(f"weights {hashlib.sha256(np.asarray(weights)).hexdigest()[:16]}")


def launch(processes, folder, kill_at):
    """Runs one job. All its processes get SIGKILL once the first prints a line that starts so."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    print(f"--- starting {processes} processes", flush=True)
    command = [sys.executable, __file__, "--folder", folder, "--host", address, str(processes)]
    with contextlib.ExitStack() as stack:
        jobs = []
        for index in range(processes):
            output = subprocess.DEVNULL if index else subprocess.PIPE
            jobs.append(
                stack.enter_context(
                    subprocess.Popen([*command, str(index)], stdout=output, text=True)
                )
            )
            stack.callback(jobs[-1].kill)
        for line in jobs[0].stdout:
            print(line, end="", flush=True)
            if kill_at and line.startswith(kill_at):
                print("--- SIGKILL", flush=True)
                return
        if any(job.wait() for job in jobs):
            sys.exit("A process failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--processes",
        type=int,
        nargs="+",
        choices=(1, 2, 4),
        default=[2, 4],
        help="the size of each job in turn; all but the last are killed (default: 2 4)",
    )
    parser.add_argument(
        "--kill-at",
        nargs="*",
        default=[],
        help='for each job, the line to kill it at, such as "step 17" (default: a random step)',
    )
    parser.add_argument("--folder", type=Path, help="for checkpoints (default: a temporary one)")
    parser.add_argument("--host", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.host:
        address, count, index = args.host[0], *map(int, args.host[1:])
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", DEVICES // count)
        jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
        host(args.folder.resolve())
        return
    killed = args.processes[:-1]
    steps = sorted(random.sample(range(SAVE_EVERY * 2 + 1, STEPS), len(killed)))
    lines = args.kill_at + [f"step {step}:" for step in steps][len(args.kill_at) :]
    with tempfile.TemporaryDirectory() as temporary:
        for processes, line in zip(killed, lines, strict=False):
            launch(processes, args.folder or temporary, line)
        launch(args.processes[-1], args.folder or temporary, None)


if __name__ == "__main__":
    main()
