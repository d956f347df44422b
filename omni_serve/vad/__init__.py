"""Voice activity detection, and the detection of a turn's end."""
