"""Callbacks that prune, mask, freeze, save and score. Each is given what it works on."""
