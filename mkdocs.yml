site_name: samestep
strict: true
use_directory_urls: false # so that site/index.html opens without a server
theme:
  name: readthedocs
  highlightjs: false # it would come from another host
hooks:
  - scripts/docs/pages.py
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

extra_css: [site.css]
nav:
  - index.md
  - Start:
      - tutorial.md
      - new-task.md
      - recipes.md
      - scripts.md
  - Every day:
      - configuration.md
      - resume.md
      - runs.md
      - sweeps.md
      - verify.md
      - failures.md
  - Data:
      - combining-data.md
      - streams.md
  - Hardware:
      - virtual-devices.md
      - gpus.md
      - large-models.md
      - clusters.md
      - remote.md
  - Shipped tasks:
      - retrieval.md
      - traffic.md
      - federated.md
      - language.md
  - In depth:
      - reference.md
      - state.md
      - performance.md
      - architecture.md
