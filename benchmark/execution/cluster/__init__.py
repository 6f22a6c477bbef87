"""`--cluster`: execution of one run across the hosts of a Dask cluster."""
