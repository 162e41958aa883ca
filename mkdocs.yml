site_name: Backdrift
use_directory_urls: false
theme:
  name: material
  font: false
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
nav:
  - index.md
  - Guides:
      - images-and-arrays.md
      - arrays.md
      - text.md
      - tables.md
      - table-privacy.md
      - table-rules.md
      - series.md
      - events.md
      - guidance.md
      - likelihood.md
      - evaluation.md
      - pretrained.md
      - training.md
      - gpu.md
  - Given this, what is that?:
      - conditions.md
      - posteriors.md
      - image-to-image.md
      - prompts.md
      - sequences.md
      - proteins.md
  - Your own network and loop:
      - gaussian.md
      - categorical.md
  - maths.md
  - performance.md
  - Reference:
      - architecture.md
      - run-format.md
      - api.md
