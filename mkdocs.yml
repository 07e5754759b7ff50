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
  - start.md
  - your-code.md
  - resume.md
  - runs.md
  - data.md
  - devices.md
  - clusters.md
  - retrieval.md
  - traffic.md
  - language.md
  - reference.md
  - contributing.md
