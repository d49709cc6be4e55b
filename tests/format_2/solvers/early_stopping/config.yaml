data: {path: table.csv, target: y}
train: {method: minibatch, batch_size: 8, lr: 0.1, epochs: 100, validation_fraction: 0.25, patience: 6}
output: {plots: false, tensorboard: false}
