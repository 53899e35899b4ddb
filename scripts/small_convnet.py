"""The model and the training loop that the image examples share, in plain JAX and Optax."""

import functools
import itertools

import jax
import numpy as np
import optax


def init(seed, widths, classes):
    """A 3 x 3 convolution for each of `widths`, and then a linear layer."""
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(0, (2 / (9 * before)) ** 0.5, (3, 3, before, after)), np.zeros(after))
        for before, after in itertools.pairwise([3, *widths])
    ]
    params = layers, (np.zeros((widths[-1], classes)), np.zeros(classes))
    return jax.tree.map(np.float32, params)


def logits(params, images):
    layers, (weights, bias) = params
    values = images
    for number, (kernel, shift) in enumerate(layers):
        strides = (1, 1) if number % 2 else (2, 2)
        values = jax.lax.conv_general_dilated(
            values, kernel, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        values = jax.nn.relu(jax.nn.standardize(values, (1, 2, 3)) + shift)
    return values.mean((1, 2)) @ weights + bias


@jax.jit
def _hits(params, batch):
    right = logits(params, batch["image"]).argmax(-1) == batch["label"]
    return (right & batch["row_mask"]).sum(), batch["row_mask"].sum()


def fit(params, train, test, epochs):
    """Trains on soft labels. `test` has integer labels, and its last batch is padded."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, epochs * len(train)))

    # The weights start where each step leaves them, or the second step would compile again.
    replicated = jax.NamedSharding(test.spec["label"].sharding.mesh, jax.P())

    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=replicated)
    def step(params, state, batch):
        def loss(params):
            scores = logits(params, batch["image"])
            return optax.softmax_cross_entropy(scores, batch["label"]).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.device_put(params, replicated)
    state = jax.jit(optimizer.init, out_shardings=replicated)(params)
    for epoch in range(epochs):
        for batch in train:  # each loop is one epoch, with a fresh shuffle
            params, state, loss = step(params, state, batch)
            if train.step % 8 == 0:  # several CPU devices can deadlock on a long queue of steps
                loss.block_until_ready()
        right, seen = np.sum([jax.device_get(_hits(params, batch)) for batch in test], 0)
        print(f"epoch {epoch + 1}: loss {loss:.3f}, test accuracy {right / seen:.3f}")
    print(train.stats)
