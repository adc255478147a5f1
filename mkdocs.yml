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
  - Overview: index.md
  - Getting started:
      - installing.md
      - quickstart.md
      - migrating.md
      - rsl-rl.md
  - How-to guides:
      - environments.md
      - suites.md
      - robots.md
      - simulators.md
      - multi-agent.md
      - sets.md
      - networks.md
      - recipes.md
      - behaviour-cloning.md
      - teachers.md
      - warm-starts.md
      - constraints.md
      - smooth-actions.md
      - durations.md
      - tuning.md
      - logging.md
      - diagnostics.md
      - checkpoints.md
      - evaluation.md
      - audit.md
      - deployment.md
      - training-to-deployment.md
      - scaling.md
  - Reference:
      - settings.md
      - reference.md
      - benchmarks.md
      - results.md
  - Explanation:
      - algorithm.md
      - preset.md
      - exploration.md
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
