data: {path: table.csv, target: y}
train: {loss: huber}
output: {plots: false, tensorboard: false}
