# `run` was written from this config in format 1. Every later version must open and resume it.
data: {path: table.csv, target: price}
train: {method: minibatch, batch_size: 4, precondition: standardize, lr: 0.05, momentum: 0.5, epochs: 40}
output: {plots: false, tensorboard: false}
