"""Deployment of a recommendation, as a plan or as a standalone bundle."""
