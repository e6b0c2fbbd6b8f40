"""`make gpu-check`: the GPU tests and a short benchmark, within ten minutes and with no network."""
