"""Runs llama.cpp's OpenCL kernels, read from a checkout, on repack's planes.

See docs/internals/checking-llama-kernels.md.
"""
