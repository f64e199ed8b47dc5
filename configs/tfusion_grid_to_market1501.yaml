# TFusion's Table 1: GRID to Market-1501.
# The paper gives no training schedule: this one is the plugin's.
model:
  name: siamese_resnet50

data:
  sources: [grid]
  targets: [market1501]
  combineall: True  # every labelled image of the source
  transforms: [random_flip, random_crop, color_jitter]
  save_dir: log/tfusion_grid_to_market1501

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

adapt:  # the incremental optimisation step; `adapt.method ''` leaves it out
  method: rank
  rounds_after_source: 3
