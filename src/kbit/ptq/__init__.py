"""Post-training quantization of a model: data, calibration, bit allocation and evaluation."""
