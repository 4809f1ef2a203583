"""Allows three tokens of eight, masks the logits in place, and picks the best one left."""

import numpy as np

import maskops

logits = np.array([[0.3, 2.0, 0.1, 1.2, 4.0, -0.5, 0.9, 3.1]], dtype=np.float32)
allowed = np.array([[True, False, False, True, False, False, True, False]])
bitmask = maskops.pack_token_bitmask(allowed)  # A grammar engine writes this for you.

maskops.apply_token_bitmask_inplace(logits, bitmask)

print("logits: ", logits[0])
print("best:   ", maskops.masked_argmax(logits, bitmask)[0])
print("backend:", maskops.explain(logits, bitmask).backend)
