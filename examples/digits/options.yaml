# trackhub run examples/digits/options.yaml
__include__: base.yaml
exp:
  dir: runs/digits
model:
  network:
    import: digits_factories:network
    channels: 32
    dropout: 0.2
optimizer:
  name: adamw
  lr: 5e-3
  weight_decay: 1e-2
  grad_clip: 1.0
  lr_scheduler:
    name: CosineAnnealingLR
    T_max: ${engine.nb_epochs}
engine:
  nb_epochs: 10
