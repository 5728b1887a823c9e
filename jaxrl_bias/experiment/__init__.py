"""From a file, or Python objects, to checked configurations."""
