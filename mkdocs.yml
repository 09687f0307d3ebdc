# `./run docs` builds the manual into site/. The site loads nothing from other hosts.
site_name: tdict
site_description: Nested tensors, arrays and per-row objects, indexed, joined and moved as one batch
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [wide.css]
watch: [README.md, examples, tdict]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # A member is shown if it has a docstring, and is public or a special method for users.
            filters: ["!^_[^_]", "!^__(getitems|getstate|setstate)__$"]
            members_order: source
            merge_init_into_class: true
            summary: true
            separate_signature: true
            line_length: 100
            show_overloads: false
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # `Args` lists each of the `**options`. tests/docs checks the names.
              warn_unknown_params: false
              warn_missing_types: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tour: tour.md
  - Guides:
      - guides/finetuning.md
      - guides/lightning.md
      - guides/rl.md
      - guides/post-training.md
      - guides/corpus.md
      - guides/tables.md
      - guides/debugging.md
  - Concepts:
      - concepts/values.md
      - concepts/indexing.md
      - concepts/joining.md
      - concepts/ragged.md
      - concepts/typed.md
      - concepts/devices.md
      - concepts/pytorch.md
      - concepts/files.md
      - concepts/processes.md
      - concepts/sharing.md
  - Reference:
      - reference/index.md
      - reference/nestedbatch.md
      - reference/ragged.md
      - reference/pad.md
      - reference/const.md
      - reference/spec.md
      - reference/replaybuffer.md
      - reference/shardwriter.md
      - reference/shardeddataset.md
      - reference/minibatchsampler.md
      - reference/zerocopy.md
  - Examples:
      - examples/index.md  # docs/hooks.py adds a page for each script
  - More:
      - migrating.md
      - upgrading.md
      - performance.md
      - formats.md
      - glossary.md
      - architecture.md
