data: {path: table.csv, target: y}
train: {}
output: {plots: false, tensorboard: false}
