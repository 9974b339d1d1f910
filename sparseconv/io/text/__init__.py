"""XYZ, PTS, TXT and CSV files, which have a line of text for each point."""
