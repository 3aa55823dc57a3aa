import sys

from train.cli import program

sys.exit(program())
