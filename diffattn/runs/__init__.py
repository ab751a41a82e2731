"""The run store, through which every command writes, and the migration of what earlier releases stored."""
