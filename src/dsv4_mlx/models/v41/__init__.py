"""DeepSeek V4.1 Flash, and all that only it has."""
