"""The maths: tensors in, tensors out, and no graph in sight."""
