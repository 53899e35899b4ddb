site_name: jaxdata
site_description: Fast, sharded, exactly reproducible data loading for JAX
# So that the site also opens from a folder.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - concepts.md
      - notebooks.md
      - Switching:
          - coming-from.md
          - from-maxtext.md
          - from-big-vision.md
          - from-flax.md
  - Data:
      - datasets.md
      - Formats:
          - arrays.md
          - other-libraries.md
          - parquet.md
          - text.md
          - tfrecord.md
          - features.md
          - tfds.md
          - webdataset.md
          - files.md
          - small-datasets.md
          - extending.md
      - Storage:
          - storage.md
          - buckets.md
          - cache.md
  - Tasks:
      - Pictures and sound:
          - images.md
          - vision.md
          - augment.md
          - audio-and-video.md
      - Text:
          - language-models.md
          - corpus.md
          - fine-tuning.md
      - Any data:
          - mix-and-filter.md
          - lengths.md
          - windows.md
          - graphs.md
  - Loading:
      - loader.md
      - multi-host.md
      - workers.md
      - memory.md
      - performance.md
  - Reference:
      - reference/datasets.md
      - reference/formats.md
      - reference/decoding.md
      - reference/loading.md
      - reference/augment.md
      - reference/extending.md
      - command-line.md
      - limits.md
  - Inside:
      - stored-formats.md
      - internals.md
