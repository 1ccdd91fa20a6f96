"""Compare the rows of tensors and sources as sets."""


def to_row_set(inputs):
    """Return the bytes of each distinct row of `inputs`, which is a tensor or a `Source`."""
    return {row.tobytes() for row in inputs[:].numpy()}
