site_name: jaxrig
exclude_docs: |
  *.py
  __pycache__
hooks:
  - docs/notebook_pages.py
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Installing: index.md
  - tutorial.md
  - jax-basics.md
  - inputs.md
  - migrating.md
  - Setting up:
      - configuration.md
      - libraries.md
  - Analysing data:
      - fitting.md
      - likelihoods.md
      - results.md
      - bootstrap.md
      - calibration.md
      - sampling.md
  - Your own functions:
      - map.md
      - fusing.md
      - sums.md
      - long-runs.md
      - nans.md
      - kernels.md
      - own-kernels.md
      - cluster.md
  - Notebooks:
      - notebooks/1-setting-up.md
      - notebooks/2-surface-and-bootstrap.md
      - notebooks/3-chains.md
      - notebooks/4-hunting-a-nan.md
      - notebooks/5-own-kernel.md
      - notebooks/6-image-cubes.md
      - notebooks/7-fused-loops.md
  - Reference:
      - reference.md
      - performance.md
      - formats.md
      - changelog.md
      - architecture.md
