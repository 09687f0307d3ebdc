"""`MinibatchSampler`, which shares an epoch among ranks and can resume it."""
