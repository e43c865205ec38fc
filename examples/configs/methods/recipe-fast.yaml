# lightning-adv fit --config examples/configs/methods/recipe-fast.yaml
# The recipe sets the method, optimizer, schedule, label smoothing and memory format.
model:
  model: {name: cifar_resnet18}
  threat: {name: Linf, eps: 8/255}
  recipe: fast
data: {name: cifar10, batch_size: 128, held_out: 0.02, augment: true, num_workers: 4}
trainer:
  max_epochs: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val/robust_acc, mode: max, filename: best}
