# lightning-adv fit --config examples/configs/methods/recipe-best.yaml
# The recipe sets the method, optimizer, schedule, label smoothing, weight averaging and memory format.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  recipe: best
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 100
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
