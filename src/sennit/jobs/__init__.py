"""Jobs over a file of rows, which resume after a crash: in one process, or on a Ray cluster."""
