"""The parts of benchmarks/output_layer.py."""
