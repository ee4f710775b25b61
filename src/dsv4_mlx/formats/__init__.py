"""How weights and cache rows are stored: each format decodes, describes and draws itself."""
