site_name: marlspec
site_description: Describe a multi-agent TorchRL env once; its specs, validation and checks follow.
use_directory_urls: false  # so that site/index.html can be opened as a file

theme:
  name: readthedocs
  highlightjs: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Move an env that you already have: moving.md
      - Write or port an env: envs.md
      - Check an env: checking.md
      - Read a report: reports.md
      - Port an env, and compare it with the original: porting.md
      - Check a policy: policies.md
      - Prove shapes: proofs.md
      - Test in CI: ci.md
      - Go fast: speed.md
      - Train: training.md
      - Write and train a card game: cards.md
      - Use sequences and memory: sequences.md
      - Use BenchMARL, PettingZoo, Gymnasium and Ray: interop.md
  - Reference:
      - Layouts: layouts.md
      - Layout files: files.md
      - Checks and problem codes: codes.md
      - Terms: terms.md
      - API: api.md
      - Results: results.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_", "!^(get|set)_extra_state$", "!^fill$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
