"""Conversion of users' data to tensors: program arguments, single arrays and streams of batches."""
