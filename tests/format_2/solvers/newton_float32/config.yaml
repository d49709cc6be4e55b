data: {path: X.npy, target: Y.npy}
train: {l2: 0.001}
output: {plots: false, tensorboard: false}
