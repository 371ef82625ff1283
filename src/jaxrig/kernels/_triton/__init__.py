"""All that imports Triton. Nothing here is imported until a kernel is launched."""
