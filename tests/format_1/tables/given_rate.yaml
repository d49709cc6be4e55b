data: {path: table.csv, target: price}
model: {degree: 2}
train: {method: minibatch, batch_size: 8, precondition: standardize, l2: 0.05, lr: 0.02, momentum: 0.5, average: 5, epochs: 20}
output: {plots: false, tensorboard: false}
