"""All that knows Lightning, but for the module itself. Start with `fit.py`."""
