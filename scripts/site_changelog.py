"""A hook of MkDocs, which adds the changelog to the site."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = (Path(config.config_file_path).parent / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
    return files
