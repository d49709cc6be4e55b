data: {path: table.csv, target: price}
model: {intercept: false}
train: {method: minibatch, engine: autograd, optimizer: Adam, precondition: whiten, lr: 0.05, validation_fraction: 0.25, patience: 50, epochs: 10}
output: {plots: false, tensorboard: false}
