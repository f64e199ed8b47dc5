# TFusion-sup (Table 4): trained and tested on Market-1501.
# The paper gives no training schedule: this one is the plugin's.
model:
  name: siamese_resnet50

data:
  sources: [market1501]
  targets: [market1501]
  transforms: [random_flip, random_crop, color_jitter]
  save_dir: log/tfusion_sup_market1501

loss:
  name: siamese
  softmax:
    label_smooth: False

train:
  lr: 0.001
  staged_lr: True
  new_layers: [classifier, verifier]
  lr_scheduler: cosine
  warmup_epoch: 2
  max_epoch: 30

test:
  dist_metric: cosine

fusion:
  enabled: True
  method: paper
  window: 700.0  # frames, as in the authors' code
