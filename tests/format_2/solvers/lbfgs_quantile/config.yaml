data: {path: table.csv, target: y}
train: {loss: quantile, quantile: 0.7}
output: {plots: false, tensorboard: false}
