# Adapt a re-identification network to Market-1501, without reading its labels.
# Pass the starting weights as model.load_weights. adapt.method sets the other defaults.
model:
  name: osnet_x0_25

data:
  targets: [market1501]
  save_dir: log/adapt_market1501

adapt:
  method: contrast

train:
  max_epoch: 22

fusion:
  rerank: True
