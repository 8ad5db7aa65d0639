"""Image files: finding, decoding, cropping and augmenting them. Training and inference share this."""
