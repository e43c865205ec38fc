# lightning-adv fit --config examples/configs/cifar10.yaml
# The schedule of Rice, Wong and Kolter (2020), which overfits robustly: the best checkpoint precedes the last.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  attack: {name: PGD, steps: 10, step_size: 2/255}
  optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
  scheduler: {name: MultiStepLR, milestones: [100, 150]}
data:
  name: cifar10
  held_out: 0.02
  augment: true
  num_workers: 4
trainer:
  max_epochs: 200
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
