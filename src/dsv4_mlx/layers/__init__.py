"""The modules of a layer. They hold weights and nothing about any sequence."""
