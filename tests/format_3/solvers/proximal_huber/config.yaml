data: {path: table.csv, target: y}
train: {loss: huber, l1: 0.05}
output: {plots: false, tensorboard: false}
