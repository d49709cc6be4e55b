# torch-gd compare configs/learning_rates.yaml
#
# Batch descent on a line, at learning rates from too small to too large, with and without momentum.
data:
  synthetic: {rows: 100, theta: [4, 3], range: [0, 2], noise: 0.2, seed: 0}
train: {epochs: 200}
vary:
  lr: [0.001, 0.03, 0.3, 1.0]
  momentum: [0, 0.7]
