site_name: oarlock
site_description: Write PyTorch for one device, run it on many.
site_dir: build/site
exclude_docs: |
  site/*.py
  __pycache__/
hooks: [docs/site/root_files.py, docs/site/reference.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]
extra_css: [site/style.css]

# A reader's browser asks no other host for anything: so no web fonts, and no repo_url, whose widget calls the code host.
theme:
  name: material
  font: false
  icon:
    logo: material/rowing
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
      primary: blue grey
      accent: deep orange
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}
      primary: blue grey
      accent: deep orange

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that code hosts make, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]]+'  # so that "parallelize" finds ol.parallelize(model)
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/site/reference.py:PublicNames]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # one entry may cover several
            docstring_section_style: list
            inherited_members: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - Coming from another library: coming-from.md
  - Guides:
      - Train:
          - models.md
          - hugging-face.md
          - lightning.md
          - data.md
          - checkpoints.md
      - Fit a large model:
          - zero.md
          - pipelines.md
          - long-sequences.md
          - experts.md
          - planning.md
      - Run:
          - running.md
          - gpus.md
          - security.md
      - Write your own parallelism:
          - tensors.md
          - collectives.md
          - operators.md
          - compile.md
          - static.md
          - rpc.md
      - Train a click model:
          - sparse.md
          - click-logs.md
          - parameter-servers.md
          - saving-tables.md
          - serving.md
      - Bring existing code:
          - convert.md
          - torch-distributed.md
          - paddle.md
          - from-paddle-servers.md
          - torchrec.md
  - Reference:
      - Python:
          - reference/models.md
          - reference/checkpoints.md
          - reference/hf.md
          - reference/lightning.md
          - reference/tensors.md
          - reference/collectives.md
          - reference/static.md
          - reference/rpc.md
          - reference/sparse.md
          - reference/paddle.md
          - reference/errors.md
      - Tables:
          - registry.md
          - convert-coverage.md
  - Project:
      - performance.md
      - design.md
      - CONTRIBUTING.md
      - CHANGELOG.md
