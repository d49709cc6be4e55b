data: {path: table.csv, target: price}
train: {l1: cv}
output: {plots: false, tensorboard: false}
