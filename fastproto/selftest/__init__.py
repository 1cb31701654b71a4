"""What `fastproto check` does: this installation's kernels, on this device, against float64."""
