# The quick start, which `packlight fit` runs with no arguments: three digit tasks, no download.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
data:
  tasks:
    - {name: digits, source: digits, split: 3}
