source: own
size: 0.02  # a fraction of the auxiliary set: 20 points of the ring
