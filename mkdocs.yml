site_name: ppo-lightning
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Training:
      - environments.md
      - suites.md
      - simulators.md
      - sets.md
      - agents.md
      - head-start.md
      - constraints.md
      - tuning.md
      - watching.md
      - diagnostics.md
      - checkpoints.md
      - scaling.md
      - shipping.md
      - migrating.md
  - The algorithm:
      - algorithm.md
      - recipes.md
  - Look-up:
      - settings.md
      - reference.md
      - installing.md
      - benchmarks.md
      - results.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_signature: false
            show_source: false
