import os
import time

import numpy as np

import notebook_harness as nh


def overwrites(x):
    x += 1
    return x


def slow(x):
    while os.path.exists("hold"):
        time.sleep(0.1)
    return np.cos(x)


options = {"checks": ["purity"], "dims": {"batch": [2]}, "dtypes": ["float32"]}
specs = [nh.Spec(layer, [("batch", 3)], **options) for layer in (np.sin, overwrites, slow)]
