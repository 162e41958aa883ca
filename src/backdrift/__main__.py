"""`python -m backdrift`, which is also how `torchrun -m` starts it."""

from backdrift.cli import main

main()
