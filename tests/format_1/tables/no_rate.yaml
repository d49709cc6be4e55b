data: {path: table.csv, target: price}
model: {degree: 2}
train: {l2: 0.05}
output: {plots: false, tensorboard: false}
