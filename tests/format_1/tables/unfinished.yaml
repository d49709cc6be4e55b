data: {path: table.csv, target: price}
model: {degree: 2}
train: {method: sgd, l2: 0.05, epochs: 6}
output: {plots: false, tensorboard: false}
