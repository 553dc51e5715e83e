"""`--http-workers`: front-end processes, which hold the connections for the main process."""
