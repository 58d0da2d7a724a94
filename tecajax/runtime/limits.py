"""The maximum values that flags and method options accept."""

MAX_COUNT = 2**31 - 1  # Counts become int32 arrays.
MAX_FLOAT = 1e38  # Other numbers become float32 arrays.
MAX_SEED = 9 * 10**18  # Within int64, also after a trial's index is added.
MAX_IMAGE_SIZE = 8192  # The height and the width, in pixels.
