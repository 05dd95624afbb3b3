site_name: shardwise
site_description: Run one plain JAX function on every SIMD lane, core, device and host.

theme:
  name: readthedocs

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Getting started: index.md
  - Guide:
      - moving.md
      - jit.md
      - bayes.md
      - explain.md
      - live.md
      - effects.md
      - keys.md
      - devices.md
      - gpu.md
      - shard-map.md
      - long-runs.md
      - studies.md
      - results.md
  - Reference:
      - guarantees.md
      - supported.md
      - accuracy.md
      - store-format.md
      - performance.md
      - api.md
  - architecture.md
