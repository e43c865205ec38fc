site_name: lightning-adv
site_description: Adversarial training and robust evaluation for PyTorch Lightning and Stable-Baselines3

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^on_", "!^(setup|teardown|state_dict|load_state_dict|state_key)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options:
              # Dataclass fields and inherited arguments are documented without being in a signature.
              warn_unknown_params: false
              warn_missing_types: false

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

nav:
  - Quick start: index.md
  - Guides:
      - guides/switching.md
      - guides/training.md
      - guides/methods.md
      - guides/tasks.md
      - guides/evaluation.md
      - guides/reports.md
      - guides/attacks.md
      - guides/backends.md
      - guides/command-line.md
      - guides/scaling.md
      - guides/certificates.md
      - guides/rl.md
      - guides/rl-evaluation.md
      - guides/rl-scaling.md
      - guides/poisoning.md
      - guides/robust-statistics.md
      - guides/shift.md
      - guides/implicit-bias.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/speed.md
      - benchmarks/evaluation.md
      - benchmarks/methods.md
      - benchmarks/modules.md
      - benchmarks/attacks.md
      - benchmarks/scaling.md
      - benchmarks/rl.md
      - benchmarks/certificates.md
      - benchmarks/poisoning.md
      - benchmarks/robust-statistics.md
      - benchmarks/shift.md
      - benchmarks/implicit-bias.md
  - Reference:
      - reference/callbacks.md
      - reference/module.md
      - reference/threats.md
      - reference/attacks.md
      - reference/methods.md
      - reference/evaluation.md
      - reference/tasks.md
      - reference/metrics.md
      - reference/certificates.md
      - reference/rl.md
      - reference/linear.md
      - reference/stats.md
      - reference/poisoning.md
      - reference/shift.md
  - architecture.md
