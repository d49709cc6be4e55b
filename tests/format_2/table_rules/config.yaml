data: {path: table.csv, target: y, categorical: zip, validation_data: validation.csv}
train: {method: minibatch, batch_size: 8, lr: 0.05, epochs: 5, precondition: standardize}
output: {plots: false, tensorboard: false}
