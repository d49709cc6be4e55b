# torch-gd train configs/worked_minibatch.yaml
#
# Each mini-batch has 20 rows, and is reused for 50 steps.
data:
  synthetic: {rows: 100, theta: [4, 3], range: [0, 2]}
train:
  method: minibatch
  loss: half_mse
  batch_size: 20
  steps_per_batch: 50
  lr: {schedule: inverse_time, t0: 5, t1: 50}
  epochs: 20
  record: step
