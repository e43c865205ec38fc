# lightning-adv fit --config examples/configs/methods/ates.yaml
# Sitawarin et al. (2020). The learning rate milestones are not from the paper.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  method: {name: ATES, gap: 0.4, start: 0.3, end: 0.7}
  attack: {name: PGD, steps: 10, step_size: 2/255}
  optimizer: {name: SGD, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
  scheduler: {name: MultiStepLR, milestones: [40, 60, 80]}
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 100
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
