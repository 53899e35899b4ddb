import numpy as np

import jaxdata as jd


def sentences():
    return jd.from_arrays({"tokens": [[n] * (1 + n * n % 11) for n in range(45)]})


def jitter(example, rng):
    return example | {"noise": rng.random(dtype=np.float32)}


def joined(examples):
    tokens = np.concatenate([example["tokens"] for example in examples])
    return {"tokens": np.pad(tokens, (0, 44 - len(tokens))), "count": len(tokens)}


def bucketed(**settings):
    return jd.Loader(jd.buckets(sentences(), [4, 12]).random_map(jitter), [16, 8], **settings)


LOADERS = {
    "buckets": lambda folder: bucketed(shuffle=jd.StreamShuffle(8, 4), epochs=2),
    "evaluation in buckets": lambda folder: bucketed(remainder="pad"),
    "repeats": lambda folder: jd.Loader(
        jd.pad(sentences(), 12)[:10].random_map(jitter), 12, repeats=6, shuffle=True
    ),
    "groups": lambda folder: jd.Loader(
        sentences(), 16, collate=joined, groups=4, shuffle=True, remainder="pad"
    ),
}
