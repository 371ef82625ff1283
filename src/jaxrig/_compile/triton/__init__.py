"""A kernel program as one Triton kernel: its `operations`, its `source`, and its `launch`."""
