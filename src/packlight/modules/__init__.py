"""The LightningModules. One training loop, in `base`, serves them all."""
