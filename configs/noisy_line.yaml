# torch-gd compare configs/noisy_line.yaml
#
# y = 4 + 3x + noise, by the three methods, each from a different initial θ. `torch-gd demo` is the same run.
data:
  synthetic: {rows: 100, theta: [4, 3], range: [0, 2], noise: 1, seed: 0}
train: {loss: half_mse, lr: 0.1, epochs: 500, record: step}
compare:
  sgd:
    sampling: replacement
    lr: {schedule: inverse_time, t0: 10, t1: 20}
    epochs: 100
    init: [2, 0]
  minibatch:
    batch_size: 4
    lr: {schedule: inverse_time, t0: 10, t1: 20}
    epochs: 100
    init: [0, 2]
