"""Where keys and values live: three layouts behind the one interface in `layout.py`."""
