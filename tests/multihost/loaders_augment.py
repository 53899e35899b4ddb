import numpy as np

import jaxdata as jd


def augmented(folder):
    def transform(batch, key):
        ops = ["brightness", "rotate"]
        image, mask = jd.augment.rand_augment(batch["image"], key, ops=ops, mask=batch["mask"])
        return {"image": image, "mask": mask}

    images = np.random.default_rng(0).integers(256, size=(48, 6, 6, 3), dtype=np.uint8)
    data = jd.from_arrays({"image": images, "mask": images[..., 0]})
    return jd.Loader(data, 16, shuffle=True, seed=1, transform=transform)


LOADERS = {"augmented": augmented}
