data: {path: table.csv, target: y}
train: {lr: 0.05, epochs: 12}
output: {plots: false, tensorboard: false}
