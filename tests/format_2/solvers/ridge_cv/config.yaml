data: {path: table.csv, target: y}
train: {l2: cv}
output: {plots: false, tensorboard: false}
