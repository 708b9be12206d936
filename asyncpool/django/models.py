"""There are none, but Django sends `pre_migrate` only for an app that has this module."""
