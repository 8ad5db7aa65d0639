"""The methods that PackNet is compared with."""
