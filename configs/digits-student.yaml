# A student with a sixteenth of the teacher's weights, trained on five images per class. Run digits-teacher.yaml first.
# With --model packlight.Classifier it is the student alone.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: runs/digits-teacher/pack.safetensors
    backbone: convnet
    backbone_args: {widths: [8, 16, 32, 64]}
    epochs: 100
data:
  image_size: 16
  batch_size: 16
  tasks:
    - {name: digits, source: digits, per_class: 5}
