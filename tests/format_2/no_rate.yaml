data: {path: table.csv, target: price, exclude: [zone, sold]}
model: {degree: 2}
output: {plots: false, tensorboard: false}
