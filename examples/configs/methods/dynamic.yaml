# lightning-adv fit --config examples/configs/methods/dynamic.yaml
# Wang et al. (2019). Their code also decays the learning rate at each update and weights examples by their loss.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 0.031}
  method: {name: DynamicAT, tolerance: 0.5, end: 100/120}
  attack: {name: PGD, steps: 10, relative_step_size: 0.25}
  optimizer: {name: SGD, lr: 0.01, momentum: 0.9}
  scheduler: {name: MultiStepLR, milestones: [59, 99]}
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 120
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
