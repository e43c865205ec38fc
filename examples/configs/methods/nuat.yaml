# lightning-adv fit --config examples/configs/methods/nuat.yaml
# Sriramanan et al. (2021), with weight averaging. Their decay of 0.9998 is a window of 6.5% of this run.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  method: {name: NuAT, weight: 4, noise: 0.5}
  optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
  scheduler: {name: OneCycleLR, max_lr: 0.1, pct_start: 0.5, anneal_strategy: linear, div_factor: 1e4, cycle_momentum: false}
  ema_window: 0.065
data: {name: cifar10, batch_size: 64, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 100
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
