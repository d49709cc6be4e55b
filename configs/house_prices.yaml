# torch-gd train configs/house_prices.yaml
#
# Synthetic house prices, with column scales that differ by a factor of 1,000. The learning rate is automatic.
data: {path: house_prices.csv, target: price}
train: {method: minibatch, batch_size: 8}
