"""The folder for downloads and indexes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$JAXDATA_CACHE`, or else the user's cache folder. It may not exist yet."""
    import platformdirs

    folder = os.environ.get("JAXDATA_CACHE") or platformdirs.user_cache_dir("jaxdata")
    return Path(os.path.expanduser(folder))
