# lightning-adv fit --config examples/configs/digits.yaml
model:
  model: {name: small_cnn, image_size: 8}
  threat: {name: Linf, eps: 2/16}
  optimizer: {name: Adam, lr: 3e-3}
data:
  name: digits
  batch_size: 64
trainer:
  max_epochs: 15
  log_every_n_steps: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
