"""The fused GPU sampler. It reads a row once, and after that only the groups that can matter.

`summary` reduces each group of 256 tokens to its top logit and softmax mass. `draw` then picks a
token, with one program for each row, and `logprobs` runs beside it. Both find the filters' cuts
through `ranking`. Nothing depends on the batch or the tile, so a seed gives one token.
"""
