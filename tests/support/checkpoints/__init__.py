"""Writers of random checkpoints, one module per file layout."""
