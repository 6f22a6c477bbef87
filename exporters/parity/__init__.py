"""The parity check: our request pipeline against the model's own library."""
