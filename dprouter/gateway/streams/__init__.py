"""Carries an answer from an engine to a client. `pipe.py` joins the parts."""
