# Give it after cifar100-superclasses: the paper's PackNet, with the network and the length of superclasses-cpu.
model:
  init_args:
    backbone: convnet
    epochs: 11
    retrain_epochs: 5
    lr: null
    statistics: false
trainer:
  limit_val_batches: 0
