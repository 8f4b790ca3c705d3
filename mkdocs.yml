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
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/photographs.md
      - tutorials/method.md
      - tutorials/devices.md
  - How-to guides:
      - running.md
      - library.md
      - own-app.md
      - own-data.md
      - pretrained.md
      - own-model.md
      - text.md
      - recipes.md
      - parts.md
      - cheap-attacks.md
      - evaluation.md
      - comparing.md
      - using-a-model.md
      - deployment.md
      - installing-devices.md
      - publishing.md
      - privacy.md
      - energy.md
      - fedmkd.md
      - gpu.md
  - Explanation:
      - method.md
      - budgets.md
      - streaming.md
      - memory.md
      - frontier.md
      - results.md
      - performance.md
      - text-energy.md
      - architecture.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - strategies.md
      - run-folder.md
      - glossary.md
