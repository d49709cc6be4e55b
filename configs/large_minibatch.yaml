# torch-gd train configs/large_minibatch.yaml
#
# 20 GB of data, generated on the GPU if there is one. On a laptop, add: data.synthetic.rows=1e6
data:
  synthetic: {rows: 50e6, features: 100}
train:
  method: minibatch
  dtype: float32
  batch_size: 32
  lr: {schedule: inverse_time, t0: 32, t1: 1000}
  epochs: 2
