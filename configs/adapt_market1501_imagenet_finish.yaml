# The second stage of adapt_market1501_imagenet.yaml alone, to repeat it with other settings.
# Pass the first stage's last checkpoint as model.load_weights.
model:
  name: osnet_x0_25

data:
  targets: [market1501]
  height: 256
  width: 128
  save_dir: log/adapt_market1501_imagenet_finish

adapt:
  method: contrast

loss:
  softmax:
    label_smooth: True

sampler:
  num_instances: 4

train:
  optim: adamw  # from this start, Muon on shuffled images gains nothing
  weight_decay: 0.05
  max_epoch: 14

fusion:
  rerank: True
