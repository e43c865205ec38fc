# lightning-adv fit --config examples/configs/methods/fast.yaml
# Two-step training, with the N-FGSM schedule of de Jorge et al. (2022).
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  method: {name: Fast}
  optimizer: {name: SGD, lr: 0.2, momentum: 0.9, weight_decay: 5e-4}
  scheduler: {name: OneCycleLR, max_lr: 0.2, pct_start: 0.5, anneal_strategy: linear, div_factor: 1e4, cycle_momentum: false}
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 30
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
