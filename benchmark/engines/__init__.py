"""One package per engine library. Its `entry` module, and the modules at this level, import no ML framework."""
