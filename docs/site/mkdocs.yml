# The settings of the site, for Zensical. `make docs` copies this file to build/, and paths are relative to that folder.
site_name: grpo-lightning
docs_dir: pages
site_dir: site
use_directory_urls: false # So that the pages can be opened as files. Only the search needs a server.
extra_css: [docs/site/style.css]

theme:
  font: false # Web fonts would be fetched from the network.
  features: [content.code.copy, navigation.footer, navigation.top, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  invalid_links: true
  invalid_link_anchors: true

# Only syntax that GitHub has too, so that a page reads the same in both places.
markdown_extensions:
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # Gives the same anchors as GitHub.
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            allow_inspection: false # Reads the source without importing it, so the build needs no torch.
            extensions: [dataclasses, ../docs/site/api_extension.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options: {ignore_init_summary: true, warn_missing_types: false}
            filters: ["!^_", "!^(on_.*|setup|teardown)$"] # Lightning's hooks are not for users to call.
            members_order: source
            merge_init_into_class: true
            heading_level: 2
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 110

nav:
  - Home: README.md
  - Start:
      - Tutorial: docs/tutorial.md
      - Coming from TRL: docs/from-trl.md
  - Recipes:
      - A judge: docs/judge.md
      - Code tests: docs/code-tests.md
      - Mixed tasks: docs/mixed-tasks.md
      - A curriculum: docs/curriculum.md
      - Starting from an SFT adapter: docs/sft-adapter.md
      - Images: docs/images.md
      - Agents: docs/agents.md
      - Tools and environments: docs/tools.md
      - MCP and OpenEnv: docs/mcp-and-openenv.md
      - Distillation: docs/distillation.md
  - Guides:
      - Training: docs/training.md
      - Data: docs/data.md
      - Data files: docs/data-files.md
      - Rewards: docs/rewards.md
      - Built-in rewards: docs/built-in-rewards.md
      - Models: docs/models.md
      - The objective: docs/objective.md
      - The command line: docs/command-line.md
      - Watching a run: docs/watching.md
      - Reading the curves: docs/curves.md
      - The report: docs/report.md
      - Sharing a model: docs/sharing.md
      - Checkpoints: docs/checkpoints.md
      - When a run stops: docs/when-a-run-stops.md
      - Lightning features: docs/lightning.md
      - Extending: docs/extending.md
      - GPUs: docs/gpus.md
      - Scaling out: docs/scaling.md
      - vLLM: docs/vllm.md
  - Callbacks:
      - AlignedCheckpoint: docs/callbacks/aligned-checkpoint.md
      - CompletionLogger: docs/callbacks/completion-logger.md
      - HFExport: docs/callbacks/hf-export.md
      - ReferencePolicy: docs/callbacks/reference-policy.md
      - VLLMWeightSync: docs/callbacks/vllm-weight-sync.md
      - Zero3Cleanup: docs/callbacks/zero3-cleanup.md
  - Reference:
      - Troubleshooting: docs/troubleshooting.md
      - Glossary: docs/glossary.md
      - Metrics: docs/metrics.md
      - API reference:
          - Overview: docs/api.md
          - docs/api/module.md
          - docs/api/objective.md
          - docs/api/data.md
          - docs/api/rewards.md
          - docs/api/generation.md
          - docs/api/agents.md
          - docs/api/teachers.md
          - docs/api/callbacks.md
          - docs/api/running.md
      - Guarantees: docs/guarantees.md
      - Architecture: docs/architecture.md
      - Performance: docs/performance.md
  - Contributing: CONTRIBUTING.md
