data: {path: table.csv, target: y}
train: {method: sgd, lr: 0.002, momentum: 0.8, average: 2, epochs: 12}
output: {plots: false, tensorboard: false}
