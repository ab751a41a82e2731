"""Brings the runs and the prepared data of earlier releases into today's plans."""
