def write_sidecars(indexer, files):
    """Without the manifest that `jaxdata index` also writes, and that readers would ask first."""
    for file in files:
        indexer.write_sidecar(file, indexer.scan(file))
