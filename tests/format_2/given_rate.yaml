data: {path: table.csv, target: [price, size]}
train: {method: minibatch, batch_size: 8, precondition: standardize, lr: 0.01, momentum: 0.5, epochs: 10}
output: {plots: false, tensorboard: false}
