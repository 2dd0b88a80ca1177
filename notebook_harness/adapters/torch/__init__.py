"""PyTorch modules and functions as layers. Importing any module here loads torch."""
