# WRN-16-1 on CIFAR-10 with 100 images per class, taught by a network from outside packlight.
# Run it in a clone, with the weights that examples/resnet20.py names.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: examples.resnet20.trained
    teacher_preprocess: {size: 32, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    teacher_classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    backbone: wrn-16-1
data:
  root: data
  holdout: 0.04
  tasks:
    - {name: cifar10, source: cifar10, per_class: 100}
