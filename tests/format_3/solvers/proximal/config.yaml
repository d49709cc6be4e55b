data: {path: table.csv, target: y}
model: {degree: 2}
train: {l1: 0.02}
output: {plots: false, tensorboard: false}
