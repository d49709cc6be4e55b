# torch-gd train configs/logistic.yaml
#
# Logistic regression on labels that are drawn with the probability σ(0.5 + 2x₁ − x₂).
data:
  synthetic: {rows: 2000, features: 2, theta: [0.5, 2, -1], target: logistic}
train: {loss: logistic}
