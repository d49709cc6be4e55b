data: {path: table.csv, target: y}
train: {precondition: standardize}
output: {plots: false, tensorboard: false}
