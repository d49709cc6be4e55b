# torch-gd train configs/worked_batch.yaml
#
# A worked example on three points of y = 2x: θ goes from [0, 0] to [1.2, 2.8], then to [0.36, 0.96].
data: {x: [1, 2, 3], y: [2, 4, 6]}
train: {method: batch, loss: half_sse, lr: 0.1, epochs: 100}
output: {steps: true}
