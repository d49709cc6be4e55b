from torch_gd.cli import program

program()
