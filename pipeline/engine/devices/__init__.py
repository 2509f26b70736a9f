"""All that differs between devices, as one object that is chosen when a model is loaded."""
