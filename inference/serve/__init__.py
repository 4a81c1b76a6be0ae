"""The live server: a page and a socket over `pipe.session`. `server.py` is the place to start reading."""
