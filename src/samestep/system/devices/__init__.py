"""What makes a result independent of the devices: seeding, rows of a global batch, and collectives."""
