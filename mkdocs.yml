site_name: trackhub
site_description: "Experiment tracking for PyTorch: log once, deliver anywhere"
site_dir: build/site
use_directory_urls: false  # The site then also works from files, with no server.

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another site.
  navigation_depth: 2

hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source without importing torch or an SDK.
            docstring_style: null
            filters:
              - "!^_"
              - "^__call__$"
              - "!^(test_|pytestmark$)"  # The contracts' own tests.
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - guide.md
      - concepts.md
  - Moving in:
      - exec.md
      - from-wandb.md
      - from-tensorboard.md
      - from-ignite.md
      - import.md
  - Tracking:
      - logging.md
      - own-engine.md
      - runs.md
      - guests.md
      - settings.md
      - provenance.md
      - clusters.md
      - buckets.md
      - kubernetes.md
      - distributed.md
  - Looking at results:
      - sweeps.md
      - notebooks.md
      - watching.md
      - reports.md
  - The bundled training loop:
      - training.md
      - checkpoints.md
      - engine.md
      - experiments.md
  - Trackers:
      - Overview: trackers/README.md
      - trackers/tensorboard.md
      - trackers/mlflow.md
      - trackers/wandb.md
      - trackers/clearml.md
      - trackers/neptune.md
      - trackers/visdom.md
      - trackers/polyaxon.md
      - trackers/trackio.md
  - What to expect:
      - guarantees.md
      - benchmarks.md
      - changelog.md
  - Extending:
      - write-a-backend.md
      - write-a-binding.md
      - write-a-source.md
      - architecture.md
      - contributing.md
  - Reference:
      - commands.md
      - run-folder.md
      - reference.md
      - api/logging.md
      - api/runs.md
      - api/training.md
      - api/integrations.md
      - api/plugins.md
