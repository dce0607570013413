"""`python -m bitsandbytes` diagnoses an install."""

from kbit.cli import main

main(["doctor"])
