"""From a file, or Python objects, to checked configurations."""

# The subfolder that earlier results are moved to. An experiment stored there still finds its code.
REPLACED = "replaced"
