"""Running CFCI-Net on a prepared case: test-time augmentation and postprocessing."""
