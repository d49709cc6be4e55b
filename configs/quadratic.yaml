# torch-gd train configs/quadratic.yaml
#
# y = 2 + x + 0.5x² + noise. The terms are standardized, so that one learning rate suits them all.
data:
  synthetic: {rows: 200, degree: 2, theta: [2, 1, 0.5], range: [-3, 3], noise: 0.5}
model: {degree: 2}
train: {precondition: standardize, lr: 0.1, epochs: 200}
