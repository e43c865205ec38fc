# An overlay for any config: lightning-adv fit --config CONFIG --config examples/configs/averaging.yaml
# Validation and checkpoints use an exponential moving average of the weights, with early stopping on robust accuracy.
# EarlyStopping's patience, in epochs, must exceed the plateau before the first learning rate decay.
trainer:
  callbacks+:
    - class_path: EMAWeightAveraging
      init_args: {decay: 0.999}
    - class_path: EarlyStopping
      init_args: {monitor: val/robust_acc, mode: max, patience: 75}
