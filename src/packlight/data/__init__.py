"""Tasks and their images: sources, decoding, augmentation, batches and the LightningDataModule."""
