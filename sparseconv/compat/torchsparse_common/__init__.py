"""What the drop-ins for TorchSparse 1.4 and 2.1 share. Each has its own tensor and its own rules
for a convolution's sites, and the rest asks those."""
