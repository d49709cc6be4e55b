data: {path: table.csv, target: y}
train: {method: minibatch, batch_size: 8, tol: 0.001}
output: {plots: false, tensorboard: false}
