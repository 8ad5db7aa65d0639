# A teacher for digits-student.yaml, with no download.
seed_everything: 0
model:
  class_path: packlight.Classifier
data:
  image_size: 16
  tasks:
    - {name: digits, source: digits}
trainer:
  default_root_dir: runs/digits-teacher
