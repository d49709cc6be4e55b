"""Train from a YAML config.

python scripts/train.py CONFIG [--out DIR] [--resume] [section.key=value ...]
torchrun --nproc-per-node 2 scripts/train.py CONFIG
"""

from torch_gd.cli import program

if __name__ == "__main__":
    program("train")
