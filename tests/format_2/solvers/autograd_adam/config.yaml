data: {path: table.csv, target: y}
train: {method: minibatch, batch_size: 16, engine: autograd, optimizer: Adam, lr: 0.05, epochs: 12}
output: {plots: false, tensorboard: false}
