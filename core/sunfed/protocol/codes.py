"""Codes for what one end tells the other. A sentence goes beside each one, and only people read the sentence.

A code that this release does not know counts as no code, so later releases may add some.
"""

NO_DATA = "no-data"  # the node's data folder cannot be read
PAUSED = "paused"  # work has failed, or been refused, several times in a row
NO_ENERGY = "no-energy"
NO_BYTES = "no-bytes"  # the data allowance does not cover the work
PACED = "paced"  # the allowance would cover it, but that is kept for later weeks and new data
PRIVATE = "private"  # its privacy budget does not cover the work
FEW_SAMPLES = "few-samples"  # too few to learn from without exposing them
