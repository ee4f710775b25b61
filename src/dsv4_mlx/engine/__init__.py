"""Generation: sequences, the prefix cache, sampling, drafting and `Session`."""
