import os

# Both must be set before TensorFlow loads.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import pytest

pytest.register_assert_rewrite("tests.support", "tests.training.by_hand", "tests.training.models")
