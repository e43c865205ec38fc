# lightning-adv fit --config examples/configs/methods/advprop.yaml
# Xie et al. (2020), with the attack and schedule of a PyTorch port for ImageNet. The optimizer is from neither.
# The goal is clean accuracy, so that metric selects the checkpoint.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 1/255}
  method: {name: AdvProp}
  attack: {name: PGD, steps: 1, step_size: 1/255}
  optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
  scheduler: {name: MultiStepLR, milestones: [30, 60, 90, 100]}
data: {name: cifar10, batch_size: 256, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 105
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/clean_acc, mode: max, filename: best}
