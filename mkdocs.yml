site_name: kbit
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from disk

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
extra_css: [site/style.css]

hooks: [docs/site/hooks.py]
exclude_docs: |
  site/*.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Overview: index.md
  - Begin:
      - tutorial.md
      - choosing.md
      - bitsandbytes.md
  - How to:
      - models.md
      - command-line.md
      - accuracy.md
      - generation.md
      - fine-tuning.md
      - gguf.md
      - checkpoints.md
      - experts.md
      - layers.md
      - optimizers.md
      - int8.md
      - qat.md
      - distributed.md
  - Help:
      - troubleshooting.md
      - limits.md
      - platforms.md
  - Reference:
      - commands.md
      - api/kbit.md
      - api/nn.md
      - api/optim.md
      - api/functional.md
      - api/qat.md
      - formats.md
      - performance.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
