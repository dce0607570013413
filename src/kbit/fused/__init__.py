"""`kbit.optimize`: a transformers decoder's blocks as a few kernels, and the loop that runs them.

`structure` finds a block's parts, and `probing` finds out what they compute. `modules` then fuses
what it can within the model's own forward pass, and `generation` runs all blocks for each new token
as one `stack` of steps. For training, `projection`, `rows` and `rotary` have the autograd nodes,
and `head` gives `logits` whose `loss` is computed in chunks.
"""
