# `scripts/run mkdocs serve` shows the site, and `scripts/run mkdocs build` writes it to site/.
site_name: rlkit
site_description: Reproducible rllab-style reinforcement learning on PyTorch and gymnasium
strict: true
use_directory_urls: false  # links then work without a server too, although search needs one
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks:
  - scripts/site_hooks.py
plugins:
  - search:
      separator: '[\s\-,.:=()\[\]"`/]+'  # finds a name within a call

extra_css:
  - site.css
theme:
  name: material
  font: false
  palette:
    primary: blue grey
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Overview: index.md
  - Start here:
      - tutorial.md
      - choosing.md
      - project.md
      - from-rllab.md
      - from-sb3.md
      - from-rsl-rl.md
  - Guides:
      - writing-an-algorithm.md
      - networks.md
      - envs.md
      - algorithms.md
      - off-policy.md
      - offline.md
      - model-based.md
      - meta-learning.md
      - multi-agent.md
      - gpus.md
      - experiments.md
      - sweeps.md
      - results.md
      - troubleshooting.md
  - Reference:
      - command-line.md
      - columns.md
      - sampler.md
      - run-files.md
      - limits.md
      - architecture.md
      - api.md
  - Measurements:
      - performance.md
      - benchmarks.md
