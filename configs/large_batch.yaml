# torch-gd train configs/large_batch.yaml
#
# 20 GB of data, generated on the GPU if there is one. On a laptop, add: data.synthetic.rows=1e6
data:
  synthetic: {rows: 50e6, features: 100}
train: {method: batch, dtype: float32, lr: 0.2, epochs: 100}
