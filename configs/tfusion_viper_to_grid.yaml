# TFusion's Table 1: VIPeR to GRID.
# The paper gives no training schedule: this one is the plugin's.
model:
  name: siamese_resnet50

data:
  sources: [viper]
  targets: [grid]
  combineall: True  # every labelled image of the source
  folds: 10
  transforms: [random_flip, random_crop, color_jitter]
  save_dir: log/tfusion_viper_to_grid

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
  max_epoch: 15

test:
  dist_metric: cosine

fusion:
  enabled: True
  method: paper

adapt:  # the incremental optimisation step; `adapt.method ''` leaves it out
  method: rank
  rounds_after_source: 3
