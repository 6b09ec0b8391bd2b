"""Building and driving any TorchRL env on behalf of the checks."""
