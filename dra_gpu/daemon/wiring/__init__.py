"""Constructs the daemon's objects, a subject in each module. No part of the daemon receives the classes here."""
