site_name: fade-flower
strict: true
site_dir: build/site
use_directory_urls: false # So that the site also opens from a disk.

theme:
  name: material
  font: false # Fonts would be fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/photographs.md
      - tutorials/own-app.md
      - tutorials/method.md
      - tutorials/devices.md
  - Training:
      - running.md
      - library.md
      - own-data.md
      - pretrained.md
      - own-model.md
      - text.md
      - memory.md
      - gpu.md
  - Research:
      - method.md
      - recipes.md
      - parts.md
      - strategies.md
      - evaluation.md
      - comparing.md
      - results.md
  - Deploying:
      - deployment.md
      - installing-devices.md
      - publishing.md
      - using-a-model.md
      - privacy.md
      - energy.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - run-folder.md
      - glossary.md
      - architecture.md
