# CIFAR-100 as its 20 superclasses in VGG-16 BN, the protocol on which CPG compares itself with PackNet.
# Network and tasks are the published ones. The schedule is ours, and is not tuned.
# --model.backbone convnet makes it fit a CPU.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: torchvision.models.vgg16_bn
    epochs: 100
    retrain_epochs: 30
    lr: 0.01
    reserve: 0
    norm: frozen
data:
  root: data
  image_size: 32
  tasks:
    - {name: aquatic_mammals, source: cifar100, classes: [beaver, dolphin, otter, seal, whale]}
    - {name: fish, source: cifar100, classes: [aquarium_fish, flatfish, ray, shark, trout]}
    - {name: flowers, source: cifar100, classes: [orchid, poppy, rose, sunflower, tulip]}
    - {name: food_containers, source: cifar100, classes: [bottle, bowl, can, cup, plate]}
    - {name: fruit_and_vegetables, source: cifar100, classes: [apple, mushroom, orange, pear, sweet_pepper]}
    - {name: household_electrical_devices, source: cifar100, classes: [clock, keyboard, lamp, telephone, television]}
    - {name: household_furniture, source: cifar100, classes: [bed, chair, couch, table, wardrobe]}
    - {name: insects, source: cifar100, classes: [bee, beetle, butterfly, caterpillar, cockroach]}
    - {name: large_carnivores, source: cifar100, classes: [bear, leopard, lion, tiger, wolf]}
    - {name: large_man-made_outdoor_things, source: cifar100, classes: [bridge, castle, house, road, skyscraper]}
    - {name: large_natural_outdoor_scenes, source: cifar100, classes: [cloud, forest, mountain, plain, sea]}
    - {name: large_omnivores_and_herbivores, source: cifar100, classes: [camel, cattle, chimpanzee, elephant, kangaroo]}
    - {name: medium_mammals, source: cifar100, classes: [fox, porcupine, possum, raccoon, skunk]}
    - {name: non-insect_invertebrates, source: cifar100, classes: [crab, lobster, snail, spider, worm]}
    - {name: people, source: cifar100, classes: [baby, boy, girl, man, woman]}
    - {name: reptiles, source: cifar100, classes: [crocodile, dinosaur, lizard, snake, turtle]}
    - {name: small_mammals, source: cifar100, classes: [hamster, mouse, rabbit, shrew, squirrel]}
    - {name: trees, source: cifar100, classes: [maple_tree, oak_tree, palm_tree, pine_tree, willow_tree]}
    - {name: vehicles_1, source: cifar100, classes: [bicycle, bus, motorcycle, pickup_truck, train]}
    - {name: vehicles_2, source: cifar100, classes: [lawn_mower, rocket, streetcar, tank, tractor]}
