# Σ-net on osnet_x0_25, sized for a CPU. Pass the starting weights as model.load_weights.
model:
  name: sigma_osnet_x0_25

data:
  sources: [market1501]
  targets: [market1501]
  height: 128
  width: 64
  transforms: [random_flip, random_crop, random_erase]
  save_dir: log/sigma_market1501_small

loss:
  name: distribution

train:
  optim: adamw
  lr: 0.004
  weight_decay: 0.05
  batch_size: 64
  max_epoch: 24
  warmup_epoch: 3
  lr_scheduler: cosine
  print_freq: 100

test:
  dist_metric: cosine
