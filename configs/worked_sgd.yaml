# torch-gd train configs/worked_sgd.yaml
#
# A worked example of two SGD steps, on rows 0 and 2: θ goes to [0.02, 0.02], then to [0.0792, 0.1976].
# For about 2,000 randomly sampled steps, add: train.sampling=replacement train.epochs=667
data: {x: [1, 2, 3], y: [2, 4, 6]}
train: {method: sgd, loss: half_sse, lr: 0.01, sampling: [0, 2], epochs: 1, record: step}
output: {steps: true}
