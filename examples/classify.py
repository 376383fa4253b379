"""classify.py BUNDLE TEXT...: prints a classifier's label for each text. It needs no PyTorch."""

import sys

import rnnx

if len(sys.argv) < 3:
    sys.exit(__doc__)
try:
    with rnnx.load(sys.argv[1]) as model:
        for prediction in model.predict(sys.argv[2:]):
            print(prediction["label"])
except rnnx.Error as error:
    sys.exit(str(error))
