"""A text classifier in int8, beside float32 and OpenVINO."""
