"""Products of many rows at the tensor cores' full rate. A GeForce has twice the rate with FP16 sums that it has with
FP32 sums, and four times in int8."""
