"""Finds how a folder, a table or an archive holds its labelled images. `finding` is the way in."""
