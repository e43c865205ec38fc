# lightning-adv fit --config examples/configs/methods/instance-adaptive.yaml
# Balaji et al. (2019). The learning rate milestones are not from the paper.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  method: {name: InstanceAdaptive, gamma: 1.9/8, smoothing: 0.1, warmup: 10/110}
  attack: {name: PGD, steps: 10, relative_step_size: 0.25}
  optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
  scheduler: {name: MultiStepLR, milestones: [70, 90, 100]}
data: {name: cifar10, batch_size: 256, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 110
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
