# lightning-adv fit --config examples/configs/methods/dajat.yaml
# Addepalli et al. (2022), with two attack steps. Their decay of 0.9996 is a window of 6% of this run.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  method: {name: AWP, method: {name: DAJAT, beta: 11, steps: 2}, gamma: 0.005, warmup: 10/110}
  optimizer: {name: SGD, lr: 0.2, momentum: 0.9, weight_decay: 5e-4}
  scheduler: CosineAnnealingLR
  ema_window: 0.06
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 110
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
